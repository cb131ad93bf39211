//! Starts an OpenAI-compatible server as a child process, and sends it requests.

use std::io::{Read, Seek};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ops::{Error, Result, bail, error};
use serde_json::{Value, json};

const PORT: &str = "{port}";
/// vLLM takes minutes on a small machine.
const START_TIMEOUT: Duration = Duration::from_secs(900);
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const LOG_TAIL_BYTES: usize = 1000;

/// A named command line, written `NAME=COMMAND`.
#[derive(Clone, Debug)]
pub struct ServerCommand {
    pub name: String,
    args: Vec<String>,
}

/// A running server, which is stopped on drop.
pub struct ServerProcess<'a> {
    name: &'a str,
    child: Child,
    log: std::fs::File,
    agent: ureq::Agent,
    base_url: String,
    model: Value,
}

impl std::str::FromStr for ServerCommand {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((name, command)) = text.split_once('=')
            && !name.is_empty()
            // Otherwise the `=` belongs to a flag, and the name is missing.
            && !name.contains(" -")
            && let Some(args) = shlex::split(command)
            && args.iter().any(|arg| arg.contains(PORT))
        {
            return Ok(Self {
                name: name.into(),
                args,
            });
        }
        bail!(
            "bad-flag",
            "expected NAME=COMMAND, with its quotes closed and {PORT} where the port goes"
        )
    }
}

impl ServerCommand {
    /// Returns once the server has generated a token.
    pub fn start(&self) -> Result<ServerProcess<'_>> {
        let failed = |cause| {
            error!(
                "race-failed",
                "cannot start {} as {:?}: {cause}", self.name, self.args[0]
            )
        };
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .map_err(failed)?
            .port();
        let log = tempfile::tempfile().map_err(failed)?;
        let args: Vec<_> = self
            .args
            .iter()
            .map(|arg| arg.replace(PORT, &port.to_string()))
            .collect();
        let child = Command::new(&args[0])
            .args(&args[1..])
            .stdin(Stdio::null())
            .stdout(log.try_clone().map_err(failed)?)
            .stderr(log.try_clone().map_err(failed)?)
            .spawn()
            .map_err(failed)?;
        let agent = checkpoint::http_client()
            .proxy(None)
            .timeout_global(Some(REPLY_TIMEOUT))
            .build()
            .into();
        let base_url = format!("http://127.0.0.1:{port}");
        let mut server = ServerProcess {
            name: &self.name,
            child,
            log,
            agent,
            base_url,
            model: Value::Null,
        };
        server.wait_until_healthy()?;
        server.model = server.fetch_json("/v1/models", None)?["data"][0]["id"].take();
        server.complete(&[100], 1)?;
        Ok(server)
    }
}

impl ServerProcess<'_> {
    fn wait_until_healthy(&mut self) -> Result<()> {
        let start = Instant::now();
        while !self.is_healthy() {
            let failure = match self.child.try_wait() {
                Ok(Some(status)) => format!("ended with {status}"),
                _ if start.elapsed() > START_TIMEOUT => "never answered /health".into(),
                _ => {
                    std::thread::sleep(POLL_INTERVAL);
                    continue;
                }
            };
            let log = self.log_tail();
            bail!(
                "race-failed",
                "{} {failure}. Its log ends: {log:?}",
                self.name
            );
        }
        Ok(())
    }

    fn is_healthy(&self) -> bool {
        let request = self.agent.get(format!("{}/health", self.base_url));
        let request = request
            .config()
            .timeout_global(Some(HEALTH_TIMEOUT))
            .build();
        request.call().is_ok_and(|reply| reply.status() == 200)
    }

    fn log_tail(&mut self) -> String {
        let mut log = Vec::new();
        if self.log.rewind().is_ok() {
            self.log.read_to_end(&mut log).ok();
        }
        let tail = &log[log.len().saturating_sub(LOG_TAIL_BYTES)..];
        String::from_utf8_lossy(tail).trim().into()
    }

    fn fetch_json(&self, route: &str, body: Option<Value>) -> Result<Value> {
        let url = format!("{}{route}", self.base_url);
        let name = self.name;
        let reply = match body {
            Some(body) => self
                .agent
                .post(url)
                .content_type("application/json")
                .send(body.to_string()),
            None => self.agent.get(url).call(),
        };
        let (status, text) = reply
            .and_then(|mut reply| Ok((reply.status(), reply.body_mut().read_to_string()?)))
            .map_err(|cause| error!("race-failed", "{name} did not answer {route}: {cause}"))?;
        match serde_json::from_str(&text) {
            Ok(json) if status == 200 => Ok(json),
            _ => bail!(
                "race-failed",
                "{name} answered {route} with {status}: {text:.300}"
            ),
        }
    }

    /// Fails unless the server reports exactly the requested number of tokens.
    pub fn complete(&self, prompt: &[u32], max_tokens: usize) -> Result<()> {
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": true,
        });
        let reply = self.fetch_json("/v1/completions", Some(body))?;
        let expected = prompt.len() + max_tokens;
        let total = &reply["usage"]["total_tokens"];
        if *total != expected {
            bail!(
                "race-failed",
                "{} counted {total} tokens of {expected}; give it a long enough context",
                self.name
            );
        }
        Ok(())
    }

    /// Sends all prompts at once.
    pub fn complete_all(&self, prompts: &[Vec<u32>], max_tokens: usize) -> Result<()> {
        std::thread::scope(|scope| {
            let mut clients = Vec::new();
            for prompt in prompts {
                clients.push(scope.spawn(|| self.complete(prompt, max_tokens)));
            }
            for client in clients {
                client
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(())
        })
    }

    /// The peak resident memory of the process, without its children, if `/proc` reports it.
    pub fn peak_bytes(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        let (_, rest) = status.split_once("VmHWM:")?;
        let kib: u64 = rest.split_whitespace().next()?.parse().ok()?;
        Some(kib * 1024)
    }
}

impl Drop for ServerProcess<'_> {
    /// Sends SIGTERM before SIGKILL, so that the server can stop its workers.
    fn drop(&mut self) {
        let start = Instant::now();
        let pid = rustix::process::Pid::from_child(&self.child);
        if matches!(self.child.try_wait(), Ok(None)) {
            rustix::process::kill_process(pid, rustix::process::Signal::TERM).ok();
        }
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < STOP_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
