//! What quantized formats share. A format supplies readers for its codes, scales and zero points,
//! and this assembles a `Weight` from them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec, ZeroPoint, bail, error};

use super::module::WeightAxis;
use super::packing::Packing;
use super::{ModuleTensors, misshapen};
use crate::tensor::{Dtype, Tensor};

/// Reads one component, such as the scales, of a range of rows.
pub type RowReader<T> = Box<dyn Fn(&Range<usize>) -> Result<Vec<T>> + Send + Sync>;
/// Reads a component that all rows share.
pub type SharedReader<T> = Box<dyn Fn() -> Result<T> + Send + Sync>;

pub struct QuantizedReader {
    pub form: Form,
    /// A byte for each input, in their original order.
    pub codes: RowReader<u8>,
    pub scales: ScaleReader,
    /// See [`WeightSpec::runs_on`].
    pub runs_on: bool,
    pub zeros: Option<RowReader<u8>>,
    pub offsets: Option<RowReader<f32>>,
    pub levels: Option<SharedReader<[f32; 16]>>,
    /// Each input's group, for act-order checkpoints.
    pub g_idx: Option<Tensor>,
    pub input_scale: Option<SharedReader<Vec<f32>>>,
}

pub struct ScaleReader {
    pub group: usize,
    pub float: Float,
    pub read: RowReader<f32>,
}

/// How scales or zero points map onto a weight: per tensor, per channel, per group or per block.
#[derive(Clone, Copy)]
pub struct ScaleGrid {
    rows_per_block: usize,
    /// Rows of one matrix. Blocks start again with each expert of a stack, and with each shard
    /// that was quantized by itself.
    height: usize,
    pub columns: usize,
    pub group: usize,
}

impl ScaleGrid {
    fn height(module: &ModuleTensors, tensor: &Tensor) -> usize {
        match tensor.shape[..] {
            [experts, _, _] if experts > 0 && module.outputs.is_multiple_of(experts) => {
                module.outputs / experts
            }
            [grid_rows, _] => module.shard_height(grid_rows).unwrap_or(module.outputs),
            _ => module.outputs,
        }
    }

    pub fn of(module: &ModuleTensors, tensor: &Tensor) -> Result<Self> {
        let height = Self::height(module, tensor);
        let columns = if tensor.shape.len() > 1 {
            tensor.shape[tensor.shape.len() - 1]
        } else {
            1
        };
        let num_matrices = module.outputs / height;
        let grid_rows = tensor
            .len()
            .checked_div(columns * num_matrices)
            .unwrap_or(0);
        let rows_per_block = if grid_rows == 1 {
            Some(height)
        } else if grid_rows == height {
            Some(1)
        } else {
            let mut sizes = module
                .declared_sizes(WeightAxis::Outputs)
                .into_iter()
                .chain([128]);
            sizes.find(|&size| height.div_ceil(size) == grid_rows)
        };
        let group = module.group_size(tensor, columns)?;
        rows_per_block
            .and_then(|rows| Self::of_blocks(module, tensor, rows, group))
            .ok_or_else(|| misshapen(tensor, &[module.outputs, columns]))
    }

    /// Returns `None` unless the tensor has one value for each such block.
    pub fn of_blocks(
        module: &ModuleTensors,
        tensor: &Tensor,
        rows_per_block: usize,
        group: usize,
    ) -> Option<Self> {
        let height = Self::height(module, tensor);
        let columns = module.inputs.div_ceil(group);
        let cells = module.outputs / height * height.div_ceil(rows_per_block) * columns;
        (cells == tensor.len()).then_some(Self {
            rows_per_block,
            height,
            columns,
            group,
        })
    }

    /// Expands the grid to one copy for each row. `read` reads a range of the tensor's elements.
    pub fn rows<T: Copy>(
        self,
        read: impl Fn(Range<usize>) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> RowReader<T> {
        let Self {
            rows_per_block,
            height,
            columns,
            ..
        } = self;
        let start = move |row: usize| {
            (row / height * height.div_ceil(rows_per_block) + row % height / rows_per_block)
                * columns
        };
        Box::new(move |rows| {
            let first = start(rows.start);
            let end = rows
                .clone()
                .last()
                .map_or(first, |last| start(last) + columns);
            let cells = read(first..end)?;
            let per_row = rows
                .clone()
                .flat_map(|row| &cells[start(row) - first..][..columns]);
            Ok(per_row.copied().collect())
        })
    }
}

impl ScaleReader {
    pub fn grid(module: &ModuleTensors, tensor: Tensor) -> Result<Self> {
        Self::on(ScaleGrid::of(module, &tensor)?, tensor)
    }

    /// Plain bytes are E8M0: each is the exponent of a power of two.
    pub fn on(grid: ScaleGrid, mut tensor: Tensor) -> Result<Self> {
        if tensor.dtype == Dtype::U8 {
            tensor.dtype = Dtype::Float(Float::E8m0);
        }
        Ok(Self {
            group: grid.group,
            float: tensor.float()?,
            read: grid.rows(move |cells| tensor.floats(cells)),
        })
    }

    /// For a form without zero points. If an exporter has stored some anyway, they must be 0.
    pub fn without_zeros(self, zeros: Option<Tensor>) -> Self {
        let Some(zeros) = zeros else {
            return self;
        };
        let checked = OnceLock::new();
        let read = self.read;
        let check = move || {
            if zeros
                .integers(0..zeros.len())?
                .iter()
                .any(|&zero| zero != 0)
            {
                bail!(
                    "unknown-format",
                    "{zeros} is not 0, as a float format's must be; quantize the model \
                     symmetrically"
                );
            }
            Ok(())
        };
        let read: RowReader<f32> = Box::new(move |rows| {
            checked.get_or_init(&check).clone()?;
            read(rows)
        });
        Self { read, ..self }
    }

    /// From a tensor that is `[groups, outputs]`.
    pub fn by_column(module: &ModuleTensors, tensor: Tensor) -> Result<Self> {
        let groups = tensor.shape.first().copied().unwrap_or(1);
        let tensor = tensor.with_shape(&[groups, module.outputs])?;
        let group = module.group_size(&tensor, groups)?;
        let float = tensor.float()?;
        Ok(Self {
            group,
            float,
            read: columns(tensor, groups, module.outputs, |row| row),
        })
    }
}

/// Reads floats that are stored transposed: group `g` of a row is at `g * stride + column_of(row)`.
pub fn columns(
    tensor: Tensor,
    groups: usize,
    stride: usize,
    column_of: impl Fn(usize) -> usize + Send + Sync + 'static,
) -> RowReader<f32> {
    let read = move || tensor.floats(0..tensor.len());
    reordered(read, groups, move |row, group| {
        group * stride + column_of(row)
    })
}

/// Reads a value for each group once and whole. `index` takes a row and a group.
pub fn reordered<T: Copy + Default + Send + Sync + 'static>(
    read: impl Fn() -> Result<Vec<T>> + Send + Sync + 'static,
    groups: usize,
    index: impl Fn(usize, usize) -> usize + Send + Sync + 'static,
) -> RowReader<T> {
    let whole = OnceLock::new();
    Box::new(move |rows| {
        let whole = whole.get_or_init(&read).as_ref().map_err(Clone::clone)?;
        Ok(gather(rows, groups, |row, group| whole[index(row, group)]))
    })
}

/// `value(row, column)` for each column of each row.
pub fn gather<T: Copy + Default>(
    rows: &Range<usize>,
    columns: usize,
    value: impl Fn(usize, usize) -> T,
) -> Vec<T> {
    let mut values = vec![T::default(); rows.len() * columns];
    for (row, values) in rows.clone().zip(values.chunks_exact_mut(columns)) {
        for (column, slot) in values.iter_mut().enumerate() {
            *slot = value(row, column);
        }
    }
    values
}

/// Codes from a tensor whose rows are packed into whole elements.
pub fn packed_rows(tensor: Tensor, packing: Packing, inputs: usize) -> RowReader<u8> {
    let width = tensor.shape[tensor.shape.len() - 1];
    let row_bytes = width * tensor.dtype.bytes();
    Box::new(move |rows| Ok(packing.unpack(tensor.rows(rows, width)?, row_bytes, inputs)))
}

/// Codes from a tensor that has two in each byte.
pub fn nibbles(module: &ModuleTensors, tensor: Tensor) -> Result<RowReader<u8>> {
    if tensor.dtype.bytes() != 1 {
        return Err(module.unknown());
    }
    let tensor = tensor.with_shape(&[module.outputs, module.inputs.div_ceil(2)])?;
    Ok(packed_rows(tensor, Packing::stream(4), module.inputs))
}

/// Unsigned codes from two signed ones in each byte.
pub fn signed_nibbles(module: &ModuleTensors, tensor: Tensor) -> Result<RowReader<u8>> {
    let signed = nibbles(module, tensor)?;
    Ok(Box::new(move |rows| {
        Ok(signed(rows)?.into_iter().map(|code| code ^ 8).collect())
    }))
}

/// The narrowest width that kernels have for codes of `bits` bits.
pub const fn kernel_bits(bits: u8) -> u8 {
    match bits {
        1 => 2,
        7 => 8,
        _ => bits,
    }
}

/// Unsigned codes. Without zero points they are symmetric around their midpoint.
pub const fn integer_form(bits: u8, has_zeros: bool) -> Form {
    Form::Affine {
        bits: kernel_bits(bits),
        zero: if has_zeros {
            ZeroPoint::PerGroup
        } else {
            ZeroPoint::Fixed(1 << (bits - 1))
        },
        offset: false,
    }
}

impl QuantizedReader {
    pub fn new(form: Form, codes: RowReader<u8>, scales: ScaleReader) -> Self {
        Self {
            form,
            codes,
            scales,
            runs_on: false,
            zeros: None,
            offsets: None,
            levels: None,
            g_idx: None,
            input_scale: None,
        }
    }

    /// See [`integer_form`].
    pub fn integers(
        bits: u8,
        codes: RowReader<u8>,
        scales: ScaleReader,
        zeros: Option<RowReader<u8>>,
    ) -> Self {
        let form = integer_form(bits, zeros.is_some());
        Self {
            zeros,
            ..Self::new(form, codes, scales)
        }
    }

    pub fn into_stored(
        mut self,
        module: &ModuleTensors,
        format: &'static str,
    ) -> Result<Option<Stored>> {
        if let Some(g_idx) = self.g_idx.take() {
            self.g_idx = Some(g_idx.with_shape(&[module.inputs])?);
        }
        let spec = WeightSpec {
            runs_on: self.runs_on,
            permuted: self.g_idx.is_some(),
            input_scaled: self.input_scale.is_some(),
            ..WeightSpec::quantized(
                module.outputs,
                module.inputs,
                self.form,
                self.scales.group,
                self.scales.float,
            )
        };
        let common = OnceLock::new();
        Ok(Some(Stored::new(format, spec, move |rows, spec| {
            let common = common
                .get_or_init(|| self.common(&spec).map(Arc::new))
                .clone()?;
            let mut codes = (self.codes)(&rows)?;
            if let Some(order) = common.order.as_ref().filter(|order| !order.is_sorted()) {
                codes = gather(&(0..rows.len()), spec.inputs, |row, column| {
                    codes[row * spec.inputs + order[column] as usize]
                });
            }
            let zeros = self
                .zeros
                .as_ref()
                .map_or(Ok(Vec::new()), |read| read(&rows))?;
            let offsets = self
                .offsets
                .as_ref()
                .map_or(Ok(Vec::new()), |read| read(&rows))?;
            Ok(Weight {
                super_scales: Vec::new(),
                super_offsets: Vec::new(),
                spec,
                codes,
                scales: (self.scales.read)(&rows)?,
                zeros,
                offsets,
                lead: spec.lead_after(0, rows.start),
                common,
            })
        })))
    }

    fn common(&self, spec: &WeightSpec) -> Result<Common> {
        let mut common = Common::default();
        if let Some(read) = &self.levels {
            common.levels = read()?;
        }
        if let Some(g_idx) = &self.g_idx {
            common.order = Some(input_order(g_idx, spec.group)?);
        }
        if let Some(read) = &self.input_scale {
            common.input_scale = Some(read()?);
        }
        Ok(common)
    }
}

/// The inputs, sorted by their groups.
fn input_order(tensor: &Tensor, group: usize) -> Result<Vec<u32>> {
    let groups = tensor.integers(0..tensor.len())?;
    let mut order: Vec<u32> = (0..groups.len() as u32).collect();
    // compressed-tensors writes -1 where it has not reordered.
    if groups.iter().all(|&group| group == -1) {
        return Ok(order);
    }
    order.sort_by_key(|&input| groups[input as usize]);
    let mut sorted_groups = order
        .iter()
        .map(|&input| groups[input as usize])
        .enumerate();
    if sorted_groups.any(|(position, found)| found != (position / group) as i64) {
        bail!(
            "bad-tensor",
            "{tensor} does not put {group} inputs in each group; check group_size in the config, \
             or quantize the model again"
        );
    }
    Ok(order)
}

/// Reads a range of integers, and adds `shift` to make unsigned codes of `bits` bits.
pub fn shifted(tensor: &Tensor, elements: Range<usize>, shift: i64, bits: u8) -> Result<Vec<u8>> {
    let out_of_range = || {
        error!(
            "bad-tensor",
            "{tensor} holds a value that does not fit {bits} bits; quantize the model again"
        )
    };
    // Signed bytes with a shift, and unsigned ones without, need no widening.
    let is_bytewise = tensor.dtype.bytes() == 1
        && (0..=128).contains(&shift)
        && (tensor.dtype == Dtype::I8) == (shift > 0);
    let codes: Vec<u8> = if is_bytewise {
        let bytes = tensor.read(elements)?;
        bytes
            .into_iter()
            .map(|byte| byte.wrapping_add(shift as u8))
            .collect()
    } else {
        let values = tensor.integers(elements)?;
        let code =
            |value: i64| u8::try_from(value.saturating_add(shift)).map_err(|_| out_of_range());
        values.into_iter().map(code).collect::<Result<_>>()?
    };
    let used_bits = codes.iter().fold(0, |used, code| used | code);
    if u32::from(used_bits) >> bits > 0 {
        return Err(out_of_range());
    }
    Ok(codes)
}

/// A weight whose codes and zero points are stored one to an element.
pub fn unpacked_integers(
    grid: ScaleGrid,
    codes: Tensor,
    scales: Tensor,
    zeros: Option<Tensor>,
    shift: i64,
    bits: u8,
) -> Result<QuantizedReader> {
    let inputs = codes.shape[codes.shape.len() - 1];
    if let Some(zeros) = zeros.as_ref().filter(|zeros| zeros.len() != scales.len()) {
        return Err(misshapen(zeros, &scales.shape));
    }
    let zero = if zeros.is_some() {
        ZeroPoint::PerGroup
    } else {
        ZeroPoint::Fixed(shift as u8)
    };
    let zeros = zeros.map(|zeros| grid.rows(move |cells| shifted(&zeros, cells, shift, bits)));
    let codes: RowReader<u8> =
        Box::new(move |rows| shifted(&codes, rows.start * inputs..rows.end * inputs, shift, bits));
    Ok(QuantizedReader {
        zeros,
        ..QuantizedReader::new(
            Form::Affine {
                bits: kernel_bits(bits),
                zero,
                offset: false,
            },
            codes,
            ScaleReader::on(grid, scales)?,
        )
    })
}
