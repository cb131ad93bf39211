use clap::Args;
use engine::Engine;

use crate::Outcome;
use crate::flags::{EngineFlags, NetworkFlags, ReplyFlags};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    replies: ReplyFlags,
    #[command(flatten)]
    network: NetworkFlags,
}

impl Serve {
    pub fn run(self) -> Outcome {
        let options = self.engine.options()?;
        let (listening, settings) = self.network.listen(self.replies.settings(&options)?)?;
        Ok(listening.serve(Engine::start(options)?, settings)?)
    }
}
