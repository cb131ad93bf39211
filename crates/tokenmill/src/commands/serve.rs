//! `serve`: the OpenAI-compatible HTTP server, in one process or under mpirun.

use clap::Args;
use cluster::Cluster;
use engine::{Engine, Error, Options};

use crate::flags::{EngineFlags, FrontendFlags, NetworkFlags};
use crate::{AlreadyReported, CommandResult};

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    frontend: FrontendFlags,
    #[command(flatten)]
    network: NetworkFlags,
}

impl ServeArgs {
    pub fn run(self) -> CommandResult {
        crate::log::start_writer_thread()?;
        if cluster::launched() == 1 {
            return self.serve(None);
        }
        let stall_timeout = self.network.stall_timeout();
        let result = cluster::join(stall_timeout, |cluster| {
            self.serve(Some(cluster)).map_err(to_engine_error)
        });
        match result {
            Err(error) if error.code == cluster::REPORTED => Err(AlreadyReported.into()),
            result => Ok(result?),
        }
    }

    fn serve(self, cluster: Option<Cluster>) -> CommandResult {
        let options = Options {
            cluster,
            ..self.engine.options()?
        };
        if let Some(cluster) = &options.cluster
            && cluster.transport.rank().index > 0
        {
            return Ok(engine::follow(options)?);
        }
        let settings = self.frontend.settings(&options)?;
        let (listening, settings) = self.network.listen(settings)?;
        let engine = Engine::start(options)?;
        Ok(listening.serve(engine, settings)?)
    }
}

fn to_engine_error(error: Box<dyn std::error::Error>) -> Error {
    match error.downcast::<Error>() {
        Ok(error) => *error,
        Err(other) => Error::new("failed", other.to_string()),
    }
}
