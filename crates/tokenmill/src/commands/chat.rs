use std::io::{IsTerminal, stdin};

use budget::Budget;
use clap::Args;
use engine::{Engine, Images, Params};
use serde_json::json;
use text::{ChatTemplate, EncodeOptions, Piece, ReplyParser, Thinking};

use crate::flags::{Attachments, EngineFlags, SamplingFlags, user_message};
use crate::{Outcome, terminal};

#[derive(Args)]
pub struct Chat {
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

impl Chat {
    pub fn run(self) -> Outcome {
        let mut options = self.engine.options()?;
        let images = self.attachments.admit(&mut options)?;
        let engine = Engine::start(options)?;
        let params = self.sampling.params();
        engine.expect_generating()?;
        let mut chat = text::Chat {
            add_generation_prompt: true,
            ..Default::default()
        };
        chat.messages.extend(
            self.system_prompt
                .map(|text| json!({"role": "system", "content": text})),
        );
        if let Some(message) = self.quick {
            return turn(&engine, &params, &images, &mut chat, &message);
        }
        let is_interactive = stdin().is_terminal();
        if is_interactive {
            tracing::info!("type a message and press Enter; Ctrl-D ends the chat");
        }
        loop {
            terminal::print(if is_interactive { "> " } else { "" });
            let Some(line) = stdin().lines().next().transpose()? else {
                return Ok(());
            };
            let message = line.trim_start_matches('\u{feff}').trim();
            if !message.is_empty() {
                match turn(&engine, &params, &images, &mut chat, message) {
                    Err(error) if is_interactive => tracing::error!("{error}"),
                    outcome => outcome?,
                }
            }
        }
    }
}

/// A turn that fails leaves the conversation as it was.
fn turn(
    engine: &Engine,
    params: &Params,
    images: &Images,
    chat: &mut text::Chat,
    message: &str,
) -> Outcome {
    let mut longer = chat.clone();
    let mut reply = String::new();
    let is_first = chat
        .messages
        .iter()
        .all(|message| message["role"] != "user");
    longer.messages.push(user_message(
        if is_first { images.urls.len() } else { 0 },
        message,
    ));
    let text = engine.render(&longer, &Budget::default())?;
    let style = engine.chat_template().and_then(ChatTemplate::reasoning);
    let (prompt, _) = engine.prompt("messages", &text, images, &EncodeOptions::default())?;
    let thinking = style.and_then(|style| Thinking::after(style, &text, "", None));
    let params = Params {
        keep_markers: thinking.is_some(),
        ..params.clone()
    };
    let mut parser = ReplyParser::new(thinking, None, true);
    let mut has_reasoned = false;
    engine.run(engine.requests(vec![prompt], &params)?, |output| {
        for piece in parser.push(&output.text, output.finish.is_some()) {
            match piece {
                Piece::Text(text) => {
                    terminal::print(if std::mem::take(&mut has_reasoned) {
                        "\n\n"
                    } else {
                        ""
                    });
                    terminal::print_generated(&text);
                    reply.push_str(&text);
                }
                Piece::Reasoning(text) | Piece::Call(text) | Piece::Arguments(text) => {
                    terminal::print(if std::mem::replace(&mut has_reasoned, true) {
                        ""
                    } else {
                        "(thinking) "
                    });
                    terminal::print_generated(&text);
                }
            }
        }
    })?;
    terminal::print('\n');
    longer
        .messages
        .push(json!({"role": "assistant", "content": reply}));
    *chat = longer;
    Ok(())
}
