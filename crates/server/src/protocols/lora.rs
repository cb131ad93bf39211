//! vLLM's routes that load and unload LoRA adapters.

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;

use super::{Endpoint, PendingJob};
use crate::app::Settings;
use crate::blocking::Workload;
use crate::error::{ApiError, Result, quote};
use crate::job::Job;
use crate::request::body::{IgnoredFields, shared_fields};

const MAX_TEXT_BYTES: usize = 4096;

#[derive(Deserialize, ToSchema)]
pub struct LoadLoraAdapterRequest {
    /// What requests give as their `model`.
    lora_name: String,
    /// A PEFT folder or GGUF file on the server, or a Hub name.
    lora_path: String,
    /// Whether it may replace an adapter of the same name.
    load_inplace: Option<bool>,
    is_3d_lora_weight: Option<bool>,
}

shared_fields!(LoadLoraAdapterRequest {});

#[derive(Deserialize, ToSchema)]
pub struct UnloadLoraAdapterRequest {
    lora_name: String,
}

shared_fields!(UnloadLoraAdapterRequest {});

impl Endpoint for LoadLoraAdapterRequest {
    type Response = String;
    const IS_PLAIN_TEXT: bool = true;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        check_text("lora_name", &self.lora_name)?;
        check_text("lora_path", &self.lora_path)?;
        // It tells how routed experts are stored, and those take no adapter.
        if self.is_3d_lora_weight == Some(true) {
            ignored.push("is_3d_lora_weight");
        }
        Ok(PendingJob::new(Some(Workload::Adapter), move |context| {
            expect_allowed(context.settings)?;
            let Self {
                lora_name: name,
                lora_path: path,
                ..
            } = self;
            if context.settings.served_model_names.contains(&name) {
                let message = format!("{} names the base model; choose another name", quote(&name));
                return Err(ApiError::bad_field("lora_name", message));
            }
            let may_replace = self.load_inplace.unwrap_or(false);
            let adapters = context.engine.adapters();
            adapters
                .load(&name, &path, may_replace)
                .map_err(load_error)?;
            tracing::info!(
                "loaded the adapter {name:?} from {:?}",
                checkpoint::redact(&path)
            );
            Ok(Job::Text(format!(
                "Success: LoRA adapter '{name}' added successfully."
            )))
        }))
    }
}

impl Endpoint for UnloadLoraAdapterRequest {
    type Response = String;
    const IS_PLAIN_TEXT: bool = true;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let name = self.lora_name;
        check_text("lora_name", &name)?;
        Ok(PendingJob::new(None, move |context| {
            expect_allowed(context.settings)?;
            if !context.engine.adapters().unload(&name) {
                let message = format!(
                    "the adapter {} cannot be found; see /v1/models",
                    quote(&name)
                );
                return Err(ApiError {
                    status: StatusCode::NOT_FOUND,
                    ..ApiError::bad_field("lora_name", message)
                });
            }
            tracing::info!("unloaded the adapter {name:?}");
            Ok(Job::Text(format!(
                "Success: LoRA adapter '{name}' removed successfully."
            )))
        }))
    }
}

fn check_text(field: &str, text: &str) -> Result<()> {
    if !(1..=MAX_TEXT_BYTES).contains(&text.len()) || text.contains(char::is_control) {
        let expected = format_args!("1 to {MAX_TEXT_BYTES} bytes, with no control characters");
        return Err(ApiError::bad_value(field, expected, quote(text)));
    }
    Ok(())
}

/// The status is vLLM's, which then has no such route.
fn expect_allowed(settings: &Settings) -> Result<()> {
    if settings.allows_lora_updating {
        return Ok(());
    }
    let message = "this server does not load or unload adapters; start it with \
                   VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora";
    Err(ApiError::new(StatusCode::NOT_FOUND, message))
}

fn load_error(error: ops::Error) -> ApiError {
    let (status, field) = match error.code {
        "lora-exists" => (StatusCode::BAD_REQUEST, "lora_name"),
        "not-a-model" | "hub-not-found" => (StatusCode::NOT_FOUND, "lora_path"),
        "unwritable-cache" => (StatusCode::INTERNAL_SERVER_ERROR, "lora_path"),
        _ => (StatusCode::BAD_REQUEST, "lora_path"),
    };
    ApiError {
        status,
        ..ApiError::bad_field(field, error.message)
    }
}
