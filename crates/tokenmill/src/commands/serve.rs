use std::net::TcpListener;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use engine::{Config, Engine};

use crate::Outcome;
use crate::flags::EngineFlags;
use crate::flags::values::object;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub engine: EngineFlags,
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    port: u16,
    /// Require one of these keys on every route but /health
    #[arg(long, value_name = "KEY", num_args = 1.., env = "VLLM_API_KEY", hide_env_values = true, help_heading = "Server")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// The names that the model answers to, in place of MODEL
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "Server")]
    served_model_name: Vec<String>,
    /// Variables for the chat template, unless a request sets them
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Server")]
    default_chat_template_kwargs: Option<Config>,
    /// Log each request's id and size
    #[arg(long, help_heading = "Server")]
    enable_log_requests: bool,
}

impl Serve {
    pub fn run(self) -> Outcome {
        let (options, host, port) = (self.engine.options()?, self.host.trim_matches(['[', ']']), self.port);
        // Before the load, so that a taken port costs no wait.
        let listener = TcpListener::bind((host, port)).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::AddrInUse => {
                format!("port {port} on {host} is already in use; stop what listens there, or choose another --port")
            }
            _ => format!("cannot listen on {host:?}, port {port} ({cause}); check --host and --port"),
        })?;
        let settings = server::Settings {
            model: options.model.clone(),
            names: if self.served_model_name.is_empty() { vec![options.model.clone()] } else { self.served_model_name },
            api_keys: self.api_key,
            chat_template_kwargs: self.default_chat_template_kwargs.unwrap_or_default().entries().clone(),
            log_requests: self.enable_log_requests,
        };
        let engine = Engine::start(options)?;
        tracing::info!("serving at http://{}/v1", listener.local_addr()?);
        Ok(server::serve(listener, engine, settings)?)
    }
}
