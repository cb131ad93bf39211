//! Mistral Small 3, Ministral 3 and Devstral 2 in GGUF.

use ops::Result;
use serde_json::Value;

use super::GgufFamily;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::rope;

pub const MISTRAL3: GgufFamily = GgufFamily {
    permutes_qk: true,
    add_to_config,
    ..GgufFamily::new("mistral3", "mistral")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["sliding_window"] = Value::Null;
    if let Some(mscale_all_dim) = keys.nonzero("rope.scaling.yarn_log_multiplier")? {
        let parameters = rope::parameters(config);
        parameters["mscale"] = 1.0.into();
        parameters["mscale_all_dim"] = mscale_all_dim.into();
    }
    rope::add_query_scale(config, keys)
}
