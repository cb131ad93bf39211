//! A server of OpenAI's protocol, started from a command and timed from outside.

use std::io::{Read, Seek};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ops::{Error, Result, bail, error};
use serde_json::{Value, json};

const PORT: &str = "{port}";
/// vLLM takes minutes on a small machine.
const START_LIMIT: Duration = Duration::from_secs(900);
const REPLY_LIMIT: Duration = Duration::from_secs(3600);
const STOP_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Contender {
    pub name: String,
    words: Vec<String>,
}

pub struct Running<'a> {
    name: &'a str,
    child: Child,
    log: std::fs::File,
    agent: ureq::Agent,
    address: String,
    model: Value,
}

impl std::str::FromStr for Contender {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = text
            .split_once('=')
            .filter(|(name, _)| !name.is_empty() && !name.contains(" -"));
        match named.and_then(|(name, command)| Some((name, shlex::split(command)?))) {
            Some((name, words)) if words.iter().any(|word| word.contains(PORT)) => Ok(Self {
                name: name.into(),
                words,
            }),
            _ => bail!(
                "bad-flag",
                "expected NAME=COMMAND, with its quotes closed and {PORT} where the port goes"
            ),
        }
    }
}

impl Contender {
    /// Returns once the server has generated a token.
    pub fn start(&self) -> Result<Running<'_>> {
        let failed = |cause| {
            error!(
                "race-failed",
                "cannot start {} as {:?}: {cause}", self.name, self.words[0]
            )
        };
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .map_err(failed)?
            .port();
        let log = tempfile::tempfile().map_err(failed)?;
        let words: Vec<_> = self
            .words
            .iter()
            .map(|word| word.replace(PORT, &port.to_string()))
            .collect();
        let child = Command::new(&words[0])
            .args(&words[1..])
            .stdin(Stdio::null())
            .stdout(log.try_clone().map_err(failed)?)
            .stderr(log.try_clone().map_err(failed)?)
            .spawn()
            .map_err(failed)?;
        let agent = checkpoint::http_client()
            .proxy(None)
            .timeout_global(Some(REPLY_LIMIT))
            .build()
            .into();
        let address = format!("http://127.0.0.1:{port}");
        let mut running = Running {
            name: &self.name,
            child,
            log,
            agent,
            address,
            model: Value::Null,
        };
        running.wait_until_healthy()?;
        running.model = running.call("/v1/models", None)?["data"][0]["id"].take();
        running.complete(&[100], 1)?;
        Ok(running)
    }
}

impl Running<'_> {
    fn wait_until_healthy(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            let health = self.agent.get(format!("{}/health", self.address));
            if health
                .config()
                .timeout_global(Some(STOP_LIMIT))
                .build()
                .call()
                .is_ok_and(|reply| reply.status() == 200)
            {
                return Ok(());
            }
            let status = self.child.try_wait().ok().flatten();
            if began.elapsed() > START_LIMIT || status.is_some() {
                let how = status.map_or("never answered /health".into(), |status| {
                    format!("ended with {status}")
                });
                let mut log = Vec::new();
                self.log
                    .rewind()
                    .and_then(|()| self.log.read_to_end(&mut log))
                    .ok();
                let end = String::from_utf8_lossy(&log[log.len().saturating_sub(1000)..]);
                bail!(
                    "race-failed",
                    "{} {how}. Its log ends: {:?}",
                    self.name,
                    end.trim()
                );
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn call(&self, route: &str, body: Option<Value>) -> Result<Value> {
        let url = format!("{}{route}", self.address);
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
        let json = serde_json::from_str(&text).ok().filter(|_| status == 200);
        json.ok_or_else(|| {
            error!(
                "race-failed",
                "{name} answered {route} with {status}: {text:.300}"
            )
        })
    }

    /// Fails unless the server reports exactly the work that was asked for.
    pub fn complete(&self, prompt: &[u32], new: usize) -> Result<()> {
        let body = json!({"model": self.model, "prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": true});
        let reply = self.call("/v1/completions", Some(body))?;
        let asked = prompt.len() + new;
        let total = &reply["usage"]["total_tokens"];
        if *total != asked {
            bail!(
                "race-failed",
                "{} counted {total} tokens of {asked}; give it a long enough context",
                self.name
            );
        }
        Ok(())
    }

    /// The most memory that the process has held, where the system says. Its children are not
    /// counted.
    pub fn peak_bytes(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        Some(
            status
                .split_once("VmHWM:")?
                .1
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()?
                * 1024.0,
        )
    }
}

impl Drop for Running<'_> {
    /// Asks first, so that a server can take its workers with it.
    fn drop(&mut self) {
        let began = Instant::now();
        let pid = rustix::process::Pid::from_child(&self.child);
        if matches!(self.child.try_wait(), Ok(None)) {
            rustix::process::kill_process(pid, rustix::process::Signal::TERM).ok();
        }
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < STOP_LIMIT {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
