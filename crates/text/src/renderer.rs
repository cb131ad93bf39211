//! Renders a Jinja template within a budget. Most renderings are quick, and run in this process.
//! The rest run in a worker process, which is charged for its real memory and ends if the client
//! leaves.

use std::sync::Arc;

use budget::Budget;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use ops::{Error, Result, error};
use serde_json::{Map, Value};
use worker::{Service, Zygote};

use crate::jinja::{self, BYTES_PER_FUEL};

/// A conversation of ten thousand messages takes a few million.
const FUEL: u64 = 50_000_000;
/// A few milliseconds and 2 MiB, which is enough for a hundred messages.
const QUICK_FUEL: u64 = 32 << 10;
/// What a zygote with a compiled template takes.
const SETUP_BYTES: usize = 2 << 20;
const TEMPLATE_NAME: &str = "chat";

pub struct Renderer {
    full: Environment<'static>,
    quick: Environment<'static>,
    zygote: Zygote<TemplateService>,
}

pub struct TemplateService(Environment<'static>);

impl Renderer {
    pub fn new(source: &str) -> std::result::Result<Self, minijinja::Error> {
        let full = compile(source)?;
        let mut quick = full.clone();
        quick.set_fuel(Some(QUICK_FUEL));
        let source: Arc<str> = source.into();
        Ok(Self {
            full,
            quick,
            zygote: Zygote::new(SETUP_BYTES, move || source.clone()),
        })
    }

    /// The text stays charged to the budget.
    pub fn render(&self, context: &Map<String, Value>, budget: &Budget) -> Result<String> {
        if budget.is_unlimited() {
            return render(&self.full, context).map_err(render_error);
        }
        let memory = budget.lease(QUICK_FUEL as usize * BYTES_PER_FUEL)?;
        let rendered = render(&self.quick, context);
        drop(memory);
        let text = match rendered {
            Err(cause) if is_out_of_fuel(&cause) => self.render_in_worker(context, budget)?,
            rendered => rendered.map_err(render_error)?,
        };
        budget.lease(text.len())?.keep();
        Ok(text)
    }

    /// For a conversation of a few words. `None` if the template refuses it.
    pub fn probe(&self, context: &Map<String, Value>) -> Option<String> {
        render(&self.quick, context).ok()
    }

    fn render_in_worker(&self, context: &Map<String, Value>, budget: &Budget) -> Result<String> {
        let json = serde_json::to_string(context).map_err(|cause| error!("bad-chat", "{cause}"))?;
        // Once as JSON, and once as the encoded message.
        let _memory = budget.lease(2 * json.len())?;
        self.zygote
            .fork(budget)?
            .call(&json)
            .map_err(|error| match error.code {
                "over-budget" => error!(
                    "over-budget",
                    "the chat template cannot render this request: {error}"
                ),
                _ => error,
            })
    }
}

impl Service for TemplateService {
    const NAME: &str = "template";

    type Setup = Arc<str>;
    /// The context, as JSON.
    type Request = String;
    type Reply = String;

    fn new(source: Arc<str>) -> std::result::Result<Self, String> {
        compile(&source)
            .map(Self)
            .map_err(|cause| cause.to_string())
    }

    fn handle(&mut self, json: String) -> std::result::Result<String, String> {
        let context = serde_json::from_str(&json)
            .map_err(|cause| format!("the messages cannot be read: {cause}"))?;
        drop(json);
        render(&self.0, &context).map_err(|cause| render_error(cause).message)
    }
}

fn compile(source: &str) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut environment = jinja::environment(FUEL)?;
    environment.add_template_owned(TEMPLATE_NAME, jinja::prepare(source)?)?;
    Ok(environment)
}

fn render(
    environment: &Environment,
    context: &Map<String, Value>,
) -> std::result::Result<String, minijinja::Error> {
    environment
        .get_template(TEMPLATE_NAME)?
        .render(Serde(context))
}

fn is_out_of_fuel(error: &minijinja::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    error.kind() == ErrorKind::OutOfFuel || cause.is_some_and(is_out_of_fuel)
}

fn render_error(cause: minijinja::Error) -> Error {
    if is_out_of_fuel(&cause) {
        return error!(
            "bad-chat",
            "the chat template runs over {FUEL} instructions on these messages; send fewer"
        );
    }
    let detail = cause
        .detail()
        .map_or_else(|| cause.to_string(), String::from);
    error!(
        "bad-chat",
        "the model's chat template refused these messages: {detail:.1000}"
    )
}
