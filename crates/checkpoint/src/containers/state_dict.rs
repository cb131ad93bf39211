//! Finds the tensors in a pickled PyTorch state dict, and lists the globals that one may use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ops::Float;
use serde_json::{Map, Value, json};

use super::Contents;
use super::pickle::{Node, NodeId, Pickle, PickleError, malformed};
use crate::file::File;
use crate::tensor::{Dtype, Tensor};

const MAX_DEPTH: usize = 24;
/// Bytes of names and descriptions. Sharing lets a small pickle describe a vast tree.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

const TORCH_GLOBALS: &str = "
    collections.OrderedDict torch.Size torch.Tensor torch.device torch.nn.parameter.Parameter
    torch.serialization._get_layout torch.storage.UntypedStorage
    torch._tensor._rebuild_from_type_v2 torch._utils._rebuild_parameter
    torch._utils._rebuild_parameter_with_state torch._utils._rebuild_tensor
    torch._utils._rebuild_tensor_v2 torch._utils._rebuild_tensor_v3
    torch._utils._rebuild_wrapper_subclass";

/// Allowed in any of torchao's modules, since they move between versions.
const TORCHAO_GLOBALS: &str = "
    AffineQuantizedTensor Float8AQTTensorImpl Float8Layout Float8MMConfig Float8PackingFormat
    Float8Tensor Int4CPUAQTTensorImpl Int4CPULayout Int4OpaqueTensor QDQTensorImpl Int4Tensor
    Int4TilePackedTo4dTensor Int8Tensor IntxUnpackedToInt8Tensor
    IntxUnpackedToInt8TensorActivationQuantization KernelPreference LinearActivationQuantizedTensor
    MXTensor NVFP4Tensor QuantizeTensorToMXKwargs QuantizeTensorToNVFP4Kwargs ScaleCalculationMode
    MappingType PerAxis PerBlock PerGroup PerRow PerTensor PerToken PlainAQTTensorImpl PlainLayout
    QDQLayout QuantizeTensorToFloat8Kwargs QuantizeTensorToInt8Kwargs TensorCoreTiledAQTTensorImpl
    TensorCoreTiledLayout WeightTensorWithLinearActivationQuantizationMetadata
    WeightTensorWithLinearActivationScaleMetadata ZeroPointDomain _input_activation_quant_func_fp8
    _int8_asymm_per_token_quant _int8_symm_per_token_quant _int8_symm_per_token_reduced_range_quant
    _int8_symm_per_token_reduced_range_quant_noop_decode _uint8_asymm_per_token_quant";

pub fn is_allowed(global: &str) -> bool {
    let listed = |list: &str, name: &str| list.split_whitespace().any(|entry| entry == name);
    listed(TORCH_GLOBALS, global)
        || element_type(global).is_some()
        || global.starts_with("torchao.") && listed(TORCHAO_GLOBALS, last_name(global))
}

fn last_name(global: &str) -> &str {
    global.rsplit('.').next().unwrap_or_default()
}

/// The type that a dtype or a storage class names, and its size.
fn element_type(global: &str) -> Option<(Dtype, usize)> {
    let dtype = match global.strip_prefix("torch.")? {
        "float32" | "FloatStorage" => Dtype::Float(Float::F32),
        "float16" | "HalfStorage" => Dtype::Float(Float::F16),
        "bfloat16" | "BFloat16Storage" => Dtype::Float(Float::Bf16),
        "float8_e4m3fn" => Dtype::Float(Float::E4m3),
        "int8" | "CharStorage" => Dtype::I8,
        "uint8" | "ByteStorage" | "storage.UntypedStorage" => Dtype::U8,
        "float8_e8m0fnu" | "float4_e2m1fn_x2" => Dtype::U8,
        "int16" | "ShortStorage" => Dtype::I16,
        "int32" | "IntStorage" => Dtype::I32,
        "int64" | "LongStorage" => Dtype::I64,
        "float64" | "DoubleStorage" => return Some((Dtype::Other("f64"), 8)),
        "bool" | "BoolStorage" => Dtype::Other("bool"),
        "float8_e5m2" | "float8_e4m3fnuz" => Dtype::Other("another kind of fp8"),
        "int1" | "int2" | "int3" | "int4" | "int5" | "int6" | "int7" | "uint4" => {
            Dtype::Other("part of a byte")
        }
        _ => return None,
    };
    Some((dtype, dtype.bytes()))
}

type Result<T> = std::result::Result<T, PickleError>;

fn expected(what: &str) -> PickleError {
    malformed(format!("expected {what} in its pickle"))
}

/// The items of a pickle that is a list of strings.
pub fn texts(pickle: &Pickle) -> Result<Vec<&str>> {
    pickle
        .list(pickle.root)?
        .iter()
        .map(|&item| pickle.text(item))
        .collect()
}

impl Pickle {
    fn list(&self, id: NodeId) -> Result<&[NodeId]> {
        if let Node::List(items) = &self.nodes[id] {
            Ok(items)
        } else {
            Err(expected("a tuple"))
        }
    }

    fn text(&self, id: NodeId) -> Result<&str> {
        if let Node::Text(text) | Node::Global(text) = &self.nodes[id] {
            Ok(text)
        } else {
            Err(expected("a name"))
        }
    }

    fn size(&self, id: NodeId) -> Result<usize> {
        if let Node::Int(size @ 0..) = self.nodes[id] {
            Ok(size as usize)
        } else {
            Err(expected("a size"))
        }
    }

    fn sizes(&self, id: NodeId) -> Result<Vec<usize>> {
        let items = self.list(id)?;
        if items.len() > 8 {
            return Err(expected("at most 8 dimensions"));
        }
        items.iter().map(|&item| self.size(item)).collect()
    }
}

/// A tensor within its storage.
struct TensorView<'a> {
    storage: &'a str,
    dtype: Dtype,
    element_size: usize,
    storage_offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Where a storage is in the file, in bytes.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub len: u64,
}

impl TensorView<'_> {
    /// How many bytes of its storage it needs.
    fn end_byte(&self) -> u64 {
        let mut end = self.storage_offset;
        if !self.shape.contains(&0) {
            end = end.saturating_add(1);
        }
        for (size, &stride) in self.shape.iter().zip(&self.strides) {
            end = end.saturating_add(size.saturating_sub(1).saturating_mul(stride));
        }
        end.saturating_mul(self.element_size) as u64
    }

    /// Counts an empty dimension as 1, so that the others are still bounded.
    fn max_elements(&self) -> u64 {
        self.shape.iter().fold(1, |count: u64, &size| {
            count.saturating_mul(size.max(1) as u64)
        })
    }
}

pub struct StateDict<'a> {
    pickle: &'a Pickle,
    views: BTreeMap<String, TensorView<'a>>,
    descriptions: BTreeMap<String, String>,
    pub storage_bytes: HashMap<&'a str, u64>,
    output_bytes: usize,
}

impl<'a> StateDict<'a> {
    /// A subclass at `module.weight` becomes tensors `module._weight_*` and a description, as in
    /// torchao's safetensors.
    pub fn read(pickle: &'a Pickle) -> Result<Self> {
        let mut dict = Self {
            pickle,
            views: BTreeMap::new(),
            descriptions: BTreeMap::new(),
            storage_bytes: HashMap::new(),
            output_bytes: 0,
        };
        let Node::Dict(entries) = &pickle.nodes[pickle.root] else {
            return Err(expected("a dict of tensors"));
        };
        for &(key, value) in entries {
            let name = pickle.text(key)?;
            let prefix = name
                .rsplit_once('.')
                .map_or(format!("_{name}_"), |(module, last)| {
                    format!("{module}._{last}_")
                });
            if let description @ Value::Object(_) = dict.visit(value, name, &prefix, 0)? {
                dict.descriptions
                    .insert(name.into(), description.to_string());
            }
        }
        Ok(dict)
    }

    /// Describes a node. If it is a tensor it is recorded as `name`, and tensors inside it are
    /// named from `prefix`.
    fn visit(&mut self, id: NodeId, name: &str, prefix: &str, depth: usize) -> Result<Value> {
        let pickle = self.pickle;
        self.output_bytes += 32 + name.len() + pickle.text(id).map_or(0, str::len);
        if depth > MAX_DEPTH || self.output_bytes > MAX_OUTPUT_BYTES {
            return Err(expected(&format!(
                "at most {MAX_DEPTH} levels and {MAX_OUTPUT_BYTES} bytes of descriptions"
            )));
        }
        let mut visit = |id: NodeId| self.visit(id, name, prefix, depth + 1);
        Ok(match &pickle.nodes[id] {
            Node::None | Node::Bytes | Node::Persistent(_) => Value::Null,
            Node::Bool(flag) => json!(flag),
            Node::Int(number) => json!(number),
            Node::Float(number) => json!(number),
            Node::Text(text) => json!(text),
            Node::Global(global) => json!({"_type": "global", "_data": last_name(global)}),
            Node::List(items) => items
                .iter()
                .map(|&item| visit(item))
                .collect::<Result<_>>()?,
            Node::Dict(entries) => {
                let mut map = Map::new();
                for &(key, value) in entries {
                    let key = pickle.text(key)?;
                    map.insert(
                        key.into(),
                        self.visit(
                            value,
                            &format!("{prefix}{key}"),
                            &format!("{prefix}{key}."),
                            depth + 1,
                        )?,
                    );
                }
                map.into()
            }
            &Node::Call {
                callee,
                arguments,
                state,
            } => match (last_name(pickle.text(callee)?), pickle.list(arguments)?) {
                ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments) => {
                    self.add_tensor(name, arguments)?
                }
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", &[inner, ..])
                | ("Size", &[inner]) => visit(inner)?,
                ("_rebuild_from_type_v2", &[rebuild, _, arguments, _])
                    if pickle.text(rebuild)?.contains("_rebuild_tensor") =>
                {
                    self.add_tensor(name, pickle.list(arguments)?)?
                }
                ("_rebuild_from_type_v2", &[_, class, _, state]) => {
                    json!({"_type": last_name(pickle.text(class)?), "_data": visit(state)?})
                }
                (class, _) => json!({"_type": class, "_data": visit(state.unwrap_or(arguments))?}),
            },
        })
    }

    fn add_tensor(&mut self, name: &str, arguments: &[NodeId]) -> Result<Value> {
        let pickle = self.pickle;
        let &[storage, storage_offset, shape, strides, ref rest @ ..] = arguments else {
            return Err(expected("a tensor's storage, offset, shape and strides"));
        };
        let Node::Persistent(storage) = pickle.nodes[storage] else {
            return Err(expected("a storage"));
        };
        let &[_, class, key, _, len, ..] = pickle.list(storage)? else {
            return Err(expected("a storage's type, key and length"));
        };
        let element_at = |id: NodeId| pickle.text(id).ok().and_then(element_type);
        let (storage_dtype, storage_element_size) =
            element_at(class).ok_or_else(|| expected("a storage's type"))?;
        // Newer dtypes have no storage class, and come as an argument.
        let (dtype, element_size) = rest
            .get(2)
            .and_then(|&dtype| element_at(dtype))
            .unwrap_or((storage_dtype, storage_element_size));
        let storage = pickle.text(key)?;
        self.output_bytes += storage.len();
        self.storage_bytes.insert(
            storage,
            pickle.size(len)?.saturating_mul(storage_element_size) as u64,
        );
        let storage_offset = pickle.size(storage_offset)?;
        let shape = pickle.sizes(shape)?;
        let strides = pickle.sizes(strides)?;
        self.views.insert(
            name.into(),
            TensorView {
                storage,
                dtype,
                element_size,
                storage_offset,
                shape,
                strides,
            },
        );
        Ok(Value::Null)
    }

    /// `locate` finds a storage by its key. The inner error is for a truncated file.
    pub fn into_contents(
        self,
        file: &Arc<File>,
        locate: impl Fn(&str) -> Option<Extent>,
    ) -> Result<ops::Result<Contents>> {
        let mut contents = Contents {
            metadata: self.descriptions,
            ..Contents::default()
        };
        for (name, view) in self.views {
            let storage = locate(view.storage)
                .ok_or_else(|| malformed(format!("the data of {name:?} is missing")))?;
            if let Err(truncated) = file.expect_len(storage.start.saturating_add(storage.len)) {
                return Ok(Err(truncated));
            }
            if view.shape.len() != view.strides.len()
                || view.end_byte() > storage.len
                || view.max_elements() > file.len
            {
                return Err(malformed(format!("{name:?} reaches outside its data")));
            }
            let offset = storage.start + (view.storage_offset * view.element_size) as u64;
            let tensor = Tensor::new(name.clone(), view.dtype, view.shape, file.clone(), offset);
            contents
                .tensors
                .insert(name, tensor.with_strides(view.strides));
        }
        Ok(Ok(contents))
    }
}
