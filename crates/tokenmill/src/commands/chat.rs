//! `chat`: a conversation in the terminal.

use std::io::{IsTerminal, stdin};

use budget::Budget;
use clap::Args;
use engine::{Engine, Images, Params};
use serde_json::json;
use text::{Chat, ChatTemplate, EncodeOptions, ReplyDelta, ReplyParser, Thinking};

use crate::flags::{Attachments, EngineFlags, SamplingFlags, user_message};
use crate::{CommandResult, terminal};

#[derive(Args)]
pub struct ChatArgs {
    #[command(flatten)]
    engine: EngineFlags,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Answer this one message and exit
    #[arg(long, value_name = "MESSAGE")]
    quick: Option<String>,
    #[command(flatten)]
    attachments: Attachments,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl ChatArgs {
    pub fn run(self) -> CommandResult {
        let mut options = self.engine.options()?;
        let images = self.attachments.prepare(&mut options)?;
        let engine = Engine::start(options)?;
        engine.expect_generating()?;
        let mut history = Chat {
            add_generation_prompt: true,
            ..Chat::default()
        };
        if let Some(text) = self.system_prompt {
            history
                .messages
                .push(json!({"role": "system", "content": text}));
        }
        let mut session = ChatSession {
            engine,
            params: self.sampling.params(),
            images,
            history,
        };
        match self.quick {
            Some(message) => session.turn(&message),
            None => session.read_messages(),
        }
    }
}

struct ChatSession {
    engine: Engine,
    params: Params,
    /// Attached to the first user message.
    images: Images,
    history: Chat,
}

impl ChatSession {
    /// Answers each line of standard input.
    fn read_messages(&mut self) -> CommandResult {
        let is_interactive = stdin().is_terminal();
        if is_interactive {
            tracing::info!("type a message and press Enter; Ctrl-D ends the chat");
        }
        loop {
            if is_interactive {
                terminal::print("> ");
            }
            let Some(line) = stdin().lines().next() else {
                return Ok(());
            };
            // A file that is piped in may start with a byte order mark.
            let line = checkpoint::decode_text("standard input", line?.into_bytes())?;
            let message = line.trim();
            if message.is_empty() {
                continue;
            }
            match self.turn(message) {
                Err(error) if is_interactive => tracing::error!("{error}"),
                result => result?,
            }
        }
    }

    /// A turn that fails leaves the history as it was.
    fn turn(&mut self, message: &str) -> CommandResult {
        let mut chat = self.history.clone();
        let is_first = chat
            .messages
            .iter()
            .all(|message| message["role"] != "user");
        let num_images = if is_first { self.images.urls.len() } else { 0 };
        chat.messages.push(user_message(num_images, message));
        let reply = self.stream_reply(&chat)?;
        chat.messages
            .push(json!({"role": "assistant", "content": reply}));
        self.history = chat;
        Ok(())
    }

    /// Prints the reply as it is generated, and returns it without its reasoning.
    fn stream_reply(&self, chat: &Chat) -> Result<String, Box<dyn std::error::Error>> {
        let engine = &self.engine;
        let text = engine.render(chat, &Budget::default())?;
        let (prompt, _) =
            engine.prompt("messages", &text, &self.images, &EncodeOptions::default())?;
        let formats = engine.chat_template().map(ChatTemplate::formats);
        let format = formats
            .map(|formats| formats.reply.clone())
            .unwrap_or_default();
        let thinking = Thinking::after(&format, &text, "", None);
        let params = Params {
            markers: format.markers(),
            ..self.params.clone()
        };
        let mut parser = ReplyParser::new(format, thinking.as_ref(), None, true);
        let mut reply = String::new();
        let mut in_reasoning = false;
        engine.run(engine.requests(vec![prompt], &params)?, |output| {
            for piece in parser.push(&output.text, output.finish.is_some()) {
                match piece {
                    ReplyDelta::Text(text) => {
                        if in_reasoning {
                            terminal::print("\n\n");
                        }
                        in_reasoning = false;
                        terminal::print_generated(&text);
                        reply.push_str(&text);
                    }
                    ReplyDelta::Reasoning(text)
                    | ReplyDelta::Call(text)
                    | ReplyDelta::Arguments(text) => {
                        if !in_reasoning {
                            terminal::print("(thinking) ");
                        }
                        in_reasoning = true;
                        terminal::print_generated(&text);
                    }
                }
            }
        })?;
        terminal::print('\n');
        Ok(reply)
    }
}
