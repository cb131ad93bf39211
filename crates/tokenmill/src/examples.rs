//! The examples at the end of each `--help`.

use clap::Command;

const MAX_TOP_LEVEL_EXAMPLES: usize = 4;

/// Each appears in the help of its subcommand. The top level shows one each for the first few.
const EXAMPLES: &[&str] = &[
    "serve HuggingFaceTB/SmolLM2-135M-Instruct",
    "serve ./model --quantization int8 --max-model-len 8192 --host 0.0.0.0 --api-key secret",
    "serve ./model-Q4_K_M.gguf",
    "plan ./model -tp 2 --device-memory 24GiB",
    "plan ./model --memory-limit 8GiB --json",
    "check ./model --deep",
    "chat HuggingFaceTB/SmolLM2-135M-Instruct",
    "complete ./model 'The capital of France is' --max-tokens 8",
    "run-batch ./model -i requests.jsonl -o results.jsonl",
    "quantize ./model --recipe gptq_int4 --calibration text.txt --output ./model-int4",
    "eval ./model-int4 --baseline ./model --tasks wikitext --limit 10",
    "compare ./model --recipes none,int8_rowwise,gptq_int4",
    "bench throughput ./model --num-prompts 8 --input-len 1024 --output-len 32",
    "bench latency ./model --batch-size 1 --num-iters 5",
    "bench serve --port 8000 --num-prompts 100 --request-rate 2",
    "bench gaps ./model --streams 4",
    "bench kernels --rows 1,32 --forms int8",
    "bench scaling ./model --cores 16,64 --workloads 1x512:1",
    "bench race 'int8=tokenmill serve ./model -q int8 --port {port}' 'bf16=tokenmill serve \
     ./model --port {port}'",
    "doctor",
    "flags",
    "levels",
    "cache list",
    "completions bash > ~/.local/share/bash-completion/completions/tokenmill",
];

/// `path` is the names of the subcommands that lead to `command`, each followed by a space.
pub fn add_to_help(mut command: Command, path: &str) -> Command {
    let mut examples: Vec<_> = EXAMPLES
        .iter()
        .filter(|example| format!("{example} ").starts_with(path))
        .collect();
    if path.is_empty() {
        examples.dedup_by_key(|example| example.split(' ').next());
        examples.truncate(MAX_TOP_LEVEL_EXAMPLES);
    }
    if !examples.is_empty() {
        let mut help = String::from("Examples:");
        for example in examples {
            help += &format!("\n  tokenmill {example}");
        }
        command = command.after_help(help);
    }
    command.mut_subcommands(|subcommand| {
        let path = format!("{path}{} ", subcommand.get_name());
        add_to_help(subcommand, &path)
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use crate::Cli;

    #[test]
    fn every_example_parses() {
        for example in super::EXAMPLES {
            let without_redirect = example.split(" > ").next().unwrap();
            let args = shlex::split(&format!("tokenmill {without_redirect}")).unwrap();
            let args = args.into_iter().map(Into::into);
            if let Err(error) = crate::flags::parse::<Cli>(Cli::command(), args) {
                panic!("{example}: {error}");
            }
        }
    }
}
