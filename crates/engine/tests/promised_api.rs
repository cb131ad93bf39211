//! A program that every later release must compile and run. It may be added to, and never changed.

use tokenmill_engine::{
    Engine, Error, Finish, Invalid, Logprob, Logprobs, Options, Output, Params, Request, Ticket,
};

#[test]
fn a_program_of_the_first_release() -> Result<(), Box<dyn std::error::Error>> {
    let (folder, configs) = (
        tempfile::tempdir()?,
        include_str!("../../../tests/configs.json").parse::<serde_json::Value>()?,
    );
    std::fs::write(
        folder.path().join("config.json"),
        configs["base"].to_string(),
    )?;
    let engine = Engine::start(Options {
        tokenizer: None::<String>,
        skip_tokenizer_init: true,
        dummy_weights: true,
        quantization: Some(String::from("int8")),
        max_model_len: Some(64usize),
        max_num_seqs: 4usize,
        tensor_parallel_size: 1usize,
        memory_limit: Some(1u64 << 30),
        seed: Some(1u64),
        threads: Some(1usize),
        ..Options::new(folder.path().to_string_lossy())
    })?;
    assert_eq!(
        (engine.max_model_len(), engine.vocabulary()),
        (64usize, 301usize)
    );
    let params = Params {
        n: Some(2i64),
        max_tokens: Some(3i64),
        temperature: Some(0.5f64),
        top_p: Some(0.9f64),
        top_k: Some(5i64),
        seed: Some(1u64),
        stop: Vec::<String>::new(),
        ignore_eos: true,
        logprobs: Some(1i64),
        stream: false,
        ..Params::default()
    };
    let requests =
        || -> Result<Vec<Request>, Invalid> { engine.requests(vec![vec![1u32, 2]], &params) };
    let outputs: Vec<Output> = engine.generate(requests()?)?;
    let Output {
        index,
        text,
        tokens,
        logprobs,
        finish,
        ..
    } = &outputs[1];
    assert_eq!(
        (*index, text.as_str(), finish),
        (1usize, "", &Some(Finish::Length))
    );
    let Logprobs {
        chosen: Logprob { token, logprob, .. },
        top,
        ..
    } = &logprobs[0];
    assert!(*token == tokens[0] && *logprob < 0f32 && top.len() == 1);

    let (mut count, (sender, receiver)) = (0, std::sync::mpsc::channel());
    engine.run(requests()?, |_: Output| count += 1)?;
    let _ticket: Ticket = engine.submit(requests()?, move |output| drop(sender.send(output)));
    assert_eq!((count, receiver.iter().count()), (2, 2));

    let encoded: Result<Vec<u32>, Invalid> = engine.encode("prompt", "There is no tokenizer", true);
    assert!(encoded.is_err());
    let Some(Error { code, message, .. }) = Engine::start(Options::new("/no/such/folder")).err()
    else {
        panic!()
    };
    assert!(code == "not-a-model" && message.contains("folder"));
    Ok(())
}
