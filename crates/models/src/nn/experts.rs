//! The ways in which checkpoints store experts.

use ops::{Result, Role};

use crate::graph::{Affine, ExpertWeights, Experts, Finder, Module};

/// Tensors that hold all experts: those before the activation, and the one after.
const STACKS: [(&[&str], &str); 5] = [
    (&["experts.gate_up_proj"], "experts.down_proj"),
    (
        &["experts.gate_proj", "experts.up_proj"],
        "experts.down_proj",
    ),
    (&["experts.up_proj"], "experts.down_proj"),
    // Granite's, and Step's.
    (&["input_linear"], "output_linear"),
    (&["gate_proj", "up_proj"], "down_proj"),
];

pub fn find_experts(finder: &Finder, experts: &Experts) -> Result<Vec<ExpertWeights>> {
    let has = |name: &str| finder.contains(&experts.module.at(name));
    let fits = |up_names: &[&str]| up_names.len() <= experts.up_names().len() && has(up_names[0]);
    if let Some((up_names, down_name)) = STACKS.into_iter().find(|(up_names, _)| fits(up_names)) {
        return find_stacked(finder, experts, up_names, down_name);
    }
    let list = experts.module.at("experts");
    let modules = (0..experts.count).map(|index| list.at(index));
    if experts.is_gated && has("experts.0.gate_up_proj") {
        return modules
            .map(|expert| find_transposed(finder, experts, &expert))
            .collect();
    }
    let (up_names, down_name) = if experts.is_gated && has("experts.0.w1") {
        (&["w1", "w3"][..], "w2")
    } else {
        (experts.up_names(), "down_proj")
    };
    let Experts {
        hidden_size,
        intermediate_size,
        ..
    } = *experts;
    let mut found = Vec::new();
    for expert in modules {
        let find =
            |name, outputs, inputs| finder.weight(&expert.linear(name).weight(outputs, inputs));
        let up = up_names
            .iter()
            .map(|name| find(name, intermediate_size, hidden_size));
        found.push(ExpertWeights {
            up: up.collect::<Result<_>>()?,
            down: find(down_name, hidden_size, intermediate_size)?,
        });
    }
    Ok(found)
}

impl Experts {
    fn up_names(&self) -> &'static [&'static str] {
        if self.is_gated {
            &["gate_proj", "up_proj"]
        } else {
            &["up_proj"]
        }
    }
}

/// One expert out of stacks that have inputs before outputs, which the checkpoint has taken apart.
fn find_transposed(finder: &Finder, experts: &Experts, expert: &Module) -> Result<ExpertWeights> {
    let Experts {
        hidden_size,
        intermediate_size: size,
        ..
    } = *experts;
    let find = |name, outputs, inputs| {
        finder.weight(
            &expert
                .linear(name)
                .with_role(Role::Transposed)
                .weight(outputs, inputs),
        )
    };
    let gate_up = find("gate_up_proj", 2 * size, hidden_size)?;
    // Each half takes the name that it has in quantized checkpoints.
    let half = |name, rows| {
        let Affine { weight, bias } = gate_up.rows(rows);
        let weight = weight.named(&finder.name(&expert.at(name)));
        Affine { weight, bias }
    };
    Ok(ExpertWeights {
        up: vec![half("gate_proj", 0..size), half("up_proj", size..2 * size)],
        down: find("down_proj", hidden_size, size)?,
    })
}

fn find_stacked(
    finder: &Finder,
    experts: &Experts,
    up_names: &[&str],
    down_name: &str,
) -> Result<Vec<ExpertWeights>> {
    let Experts {
        count,
        hidden_size,
        intermediate_size,
        ..
    } = *experts;
    let find =
        |name, outputs, inputs| finder.weight(&experts.module.linear(name).weight(outputs, inputs));
    let parts_per_stack = experts.up_names().len() / up_names.len();
    let up_stacks = up_names.iter().map(|name| {
        find(
            name,
            count * parts_per_stack * intermediate_size,
            hidden_size,
        )
    });
    let up_stacks = up_stacks.collect::<Result<Vec<_>>>()?;
    let down_stack = find(down_name, count * hidden_size, intermediate_size)?;
    let list = finder.name(&experts.module.at("experts"));
    let mut found = Vec::new();
    for index in 0..count {
        // Each piece takes the name that it has in checkpoints with a tensor for each.
        let piece = |stack: &Affine, position: usize, rows: usize, name: &str| {
            let Affine { weight, bias } = stack.rows(position * rows..(position + 1) * rows);
            Affine {
                weight: weight.named(&format!("{list}.{index}.{name}")),
                bias,
            }
        };
        let up = experts.up_names().iter().enumerate().map(|(part, name)| {
            let position = index * parts_per_stack + part % parts_per_stack;
            piece(
                &up_stacks[part / parts_per_stack],
                position,
                intermediate_size,
                name,
            )
        });
        found.push(ExpertWeights {
            up: up.collect(),
            down: piece(&down_stack, index, hidden_size, "down_proj"),
        });
    }
    Ok(found)
}
