//! Mixtures of experts. Tokens are routed and sorted on the GPU, and one launch multiplies all
//! experts of one format.

use ops::{LinearInput, Moe, MoeWorkspace, Rank, Scoring, error};

use crate::jobs::{self, Ending, FEW_TOKENS, Prepare, Product, ROW_THREADS, Routing, Run};
use crate::linear::Linear;
use crate::memory::Tensor;
use crate::project::Input;
use crate::queue::Section;
use crate::{Cuda, backend};

pub const MOST_EXPERTS: usize = 4096;
/// That are sorted at once.
const MOST_ASSIGNMENTS: usize = 16384;
pub const ROUTING_BYTES: usize = 5 * 4 * MOST_ASSIGNMENTS
    + size_of::<Run>() * (MOST_EXPERTS + MOST_ASSIGNMENTS / FEW_TOKENS as usize);

impl Cuda {
    pub(crate) fn mix(
        &mut self,
        experts: &Moe<Self>,
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Tensor>,
        out: &mut Tensor,
    ) {
        let x = expert_input.x;
        let inner = workspace.intermediate;
        let results = workspace.expert_outputs;
        let count = experts.experts.len();
        let active = experts.top_k;
        let hidden = x.columns;
        let width = experts.experts[0].intermediate_size;
        let out = out.reshape(x.rows, hidden, false);
        // As many tokens at once as the scratch has room for all the assignments of.
        let room = [(inner.region.bytes, width), (results.region.bytes, hidden)]
            .map(|(bytes, columns)| bytes / (2 * columns.next_multiple_of(8)));
        let room = room
            .into_iter()
            .fold(MOST_ASSIGNMENTS, usize::min)
            .min(self.scratch.spare.bytes / (2 * hidden.max(width).next_multiple_of(128)));
        if count > MOST_EXPERTS || active > room {
            return self.queue.attempt(|_| {
                Err(error!(
                    "too-many-experts",
                    "a GPU runs at most 64 of {MOST_EXPERTS} experts; use --device cpu"
                ))
            });
        }
        let list =
            |index: usize| self.scratch.routing.address + (4 * MOST_ASSIGNMENTS * index) as u64;
        let [chosen, weights, slots, slot_tokens, slot_experts, runs] = std::array::from_fn(list);
        let (biases, groups, kept) = match &experts.scoring {
            Scoring::Softmax => (0, 1, 1),
            Scoring::Sigmoid {
                correction_bias,
                n_group,
                topk_group,
            } => (correction_bias.address, *n_group as u32, *topk_group as u32),
        };
        for first in (0..x.rows).step_by(room / active) {
            let tokens = (room / active).min(x.rows - first);
            let assignments = tokens * active;
            let rows_of = |input: &LinearInput<Self>| Input {
                view: input.x.view().skip_rows(first),
                rows: tokens,
                norm: backend::norm(input.norm),
            };
            let input = rows_of(&expert_input);
            self.apply(rows_of(&router_input), &experts.router, None, count, inner);
            // Some experts get far more than their share.
            let run_rows = self.block_tokens(2 * assignments / count);
            let routing = Routing {
                logits: inner.view(),
                results: results.reshape(assignments, hidden, true),
                out: out.skip_rows(first),
                chosen,
                weights,
                slots,
                slot_tokens,
                slot_experts,
                runs,
                tokens: tokens as u32,
                columns: hidden as u32,
                count: count as u32,
                active: active as u32,
                run_rows: run_rows as u32,
                most_runs: assignments.min(count + assignments / run_rows) as u32,
                normalizes: experts.norm_topk_prob.into(),
                biases,
                gains: experts
                    .expert_scales
                    .as_ref()
                    .map_or(0, |gains| gains.address),
                groups,
                kept,
            };
            self.queue
                .launch(self.kernels.route, [tokens, 1, 1], routing);
            self.queue
                .launch(self.kernels.sort_assignments, [1; 3], routing);

            let (ups, downs): (Vec<_>, Vec<_>) = experts
                .experts
                .iter()
                .map(|expert| (&expert.up, &expert.down))
                .unzip();
            let view = inner.reshape(assignments, width, true);
            self.multiply_runs(
                Input {
                    rows: assignments,
                    ..input
                },
                true,
                &ups,
                ups[0].ending(view, width),
                &routing,
            );
            self.exchange(view, assignments, |rank| rank.shard_outputs(width));
            let input = Input {
                view,
                rows: assignments,
                norm: jobs::Norm::default(),
            };
            self.multiply_runs(
                input,
                false,
                &downs,
                downs[0].ending(routing.results, hidden),
                &routing,
            );
            self.queue.launch(
                self.kernels.mix_experts,
                [tokens, hidden.div_ceil(ROW_THREADS as usize), 1],
                routing,
            );
        }
        self.exchange(out, x.rows, |rank: Rank| rank.shard_outputs(hidden));
    }

    /// Offloaded experts are read where they lie, since few of them are needed.
    fn multiply_runs(
        &mut self,
        input: Input,
        reads_tokens: bool,
        linears: &[&Linear],
        ending: Ending,
        routing: &Routing,
    ) {
        for index in 0..2 {
            let mut left: Vec<_> = linears
                .iter()
                .map(|linear| linear.passes.get(index))
                .collect();
            while let Some(pass) = left.iter().find_map(|pass| *pass) {
                let table = left.iter_mut().zip(linears).map(|(own, linear)| {
                    let own = own.take_if(|own| {
                        (own.format, own.combine, own.reads_plainly)
                            == (pass.format, pass.combine, pass.reads_plainly)
                    });
                    own.map_or([0; 2], |own| {
                        [own.parts.start, own.parts.end - 1]
                            .map(|part| linear.address + linear.parts[part].offset)
                    })
                });
                let table = self.queue.put(Section::Steady, &table.collect::<Vec<_>>());
                let stride = pass.format.padded(linears[0].inputs) as u32;
                let mut inputs = input.view.values;
                if reads_tokens || !input.suits(pass, linears[0].inputs) {
                    inputs = self.scratch.spare.address;
                    let rows = if reads_tokens { routing.slot_tokens } else { 0 };
                    let kind = pass.format.input_type();
                    let job = Prepare {
                        from: input.view,
                        norm: input.norm,
                        rows,
                        experts: routing.slot_experts,
                        table,
                        to: inputs,
                        stride,
                        kind,
                        ..Prepare::default()
                    };
                    self.queue
                        .launch(self.kernels.prepare, [input.rows, 1, 1], job);
                }
                let ending = Ending {
                    combine: pass.combine,
                    ..ending
                };
                let job = Product {
                    ending,
                    runs: routing.runs,
                    table,
                    inputs,
                    stride,
                    part_count: 1,
                    splits: 1,
                    ..Product::default()
                };
                self.by_own_kernels(
                    pass,
                    job,
                    linears[0].parts[0].outputs,
                    Some((routing.most_runs as usize, routing.run_rows as usize)),
                );
            }
        }
    }
}
