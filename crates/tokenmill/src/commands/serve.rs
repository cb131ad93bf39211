use clap::Args;
use cluster::Cluster;
use engine::{Engine, Error, Options};

use crate::flags::{EngineFlags, NetworkFlags, ReplyFlags};
use crate::{Outcome, Reported};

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
        crate::log::never_block()?;
        if cluster::launched() == 1 {
            return self.serve(None);
        }
        let stall_timeout = self.network.stall_timeout();
        let in_cluster = |cluster| {
            self.serve(Some(cluster)).map_err(|error| {
                error
                    .downcast()
                    .map_or_else(|other| Error::new("failed", other.to_string()), |own| *own)
            })
        };
        cluster::join(stall_timeout, in_cluster).map_err(|error| {
            if error.code == cluster::REPORTED {
                Reported.into()
            } else {
                error.into()
            }
        })
    }

    fn serve(self, cluster: Option<Cluster>) -> Outcome {
        let options = Options {
            cluster,
            ..self.engine.options()?
        };
        if options
            .cluster
            .as_ref()
            .is_some_and(|cluster| cluster.transport.rank().index > 0)
        {
            return Ok(engine::follow(options)?);
        }
        let (listening, settings) = self.network.listen(self.replies.settings(&options)?)?;
        Ok(listening.serve(Engine::start(options)?, settings)?)
    }
}
