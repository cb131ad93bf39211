//! What quantized formats have in common: they say how to read each piece of a range of rows, and
//! this joins them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec, Zero, bail, error};

use super::{Module, misshapen};
use crate::tensor::{Dtype, Tensor};

/// Reads one piece of the given rows, row after row.
pub type Rows<T> = Box<dyn Fn(&Range<usize>) -> Result<Vec<T>> + Send + Sync>;
/// Reads a piece that all rows share.
pub type Shared<T> = Box<dyn Fn() -> Result<T> + Send + Sync>;

pub struct Quantized {
    pub form: Form,
    /// A byte for each input, in the inputs' own order.
    pub codes: Rows<u8>,
    pub scales: Scales,
    /// See [`WeightSpec::runs_on`].
    pub runs_on: bool,
    pub zeros: Option<Rows<u8>>,
    pub offsets: Option<Rows<f32>>,
    pub levels: Option<Shared<[f32; 16]>>,
    /// Each input's group, for checkpoints that quantized them out of order.
    pub group_of_input: Option<Tensor>,
    pub input_scale: Option<Shared<Vec<f32>>>,
}

pub struct Scales {
    pub group: usize,
    pub float: Float,
    pub read: Rows<f32>,
}

/// How a tensor of scales or zeros covers a weight: one value for all, for each row, for each group
/// or for each block.
#[derive(Clone, Copy)]
pub struct Grid {
    rows_a_cell: usize,
    /// Rows of one matrix. In a stack of experts, blocks start again with each.
    height: usize,
    pub columns: usize,
    pub group: usize,
}

impl Grid {
    fn height(module: &Module, tensor: &Tensor) -> usize {
        let stacked = tensor.shape.first().filter(|&&count| {
            tensor.shape.len() == 3 && count > 0 && module.outputs.is_multiple_of(count)
        });
        module.outputs / stacked.unwrap_or(&1)
    }

    pub fn of(module: &Module, tensor: &Tensor) -> Result<Self> {
        let height = Self::height(module, tensor);
        let columns = if tensor.shape.len() > 1 {
            tensor.shape[tensor.shape.len() - 1]
        } else {
            1
        };
        let rows_a_cell = match tensor
            .len()
            .checked_div(columns * (module.outputs / height))
            .unwrap_or(0)
        {
            1 => Some(height),
            rows if rows == height => Some(1),
            rows => module
                .declared_sizes(0)
                .into_iter()
                .chain([128])
                .find(|&size| height.div_ceil(size) == rows),
        };
        let group = module.group_size(tensor, columns)?;
        rows_a_cell
            .and_then(|rows| Self::of_blocks(module, tensor, [rows, group]))
            .ok_or_else(|| misshapen(tensor, &[module.outputs, columns]))
    }

    /// Gives nothing unless the tensor has one value for each such block.
    pub fn of_blocks(
        module: &Module,
        tensor: &Tensor,
        [rows_a_cell, group]: [usize; 2],
    ) -> Option<Self> {
        let height = Self::height(module, tensor);
        let columns = module.inputs.div_ceil(group);
        let cells = module.outputs / height * height.div_ceil(rows_a_cell) * columns;
        (cells == tensor.len()).then_some(Self {
            rows_a_cell,
            height,
            columns,
            group,
        })
    }

    /// Gives each row its own copy of its cells, which `read` takes from a run of the tensor's
    /// elements.
    pub fn rows<T: Copy>(
        self,
        read: impl Fn(Range<usize>) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> Rows<T> {
        let Self {
            rows_a_cell,
            height,
            columns,
            ..
        } = self;
        let start = move |row: usize| {
            (row / height * height.div_ceil(rows_a_cell) + row % height / rows_a_cell) * columns
        };
        Box::new(move |rows| {
            let cells = read(
                start(rows.start)
                    ..rows
                        .clone()
                        .last()
                        .map_or(start(rows.start), |last| start(last) + columns),
            )?;
            Ok(rows
                .clone()
                .flat_map(|row| &cells[start(row) - start(rows.start)..][..columns])
                .copied()
                .collect())
        })
    }
}

impl Scales {
    pub fn grid(module: &Module, tensor: Tensor) -> Result<Self> {
        Self::on(Grid::of(module, &tensor)?, tensor)
    }

    pub fn on(grid: Grid, tensor: Tensor) -> Result<Self> {
        Ok(Self {
            group: grid.group,
            float: tensor.float()?,
            read: grid.rows(move |cells| tensor.floats(cells)),
        })
    }

    /// For a form that has no zero points. Exporters may store some all the same, and those must be
    /// 0.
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
        let read: Rows<f32> = Box::new(move |rows| {
            checked.get_or_init(&check).clone()?;
            read(rows)
        });
        Self { read, ..self }
    }

    /// From a tensor that is `[groups, outputs]`.
    pub fn by_column(module: &Module, tensor: Tensor) -> Result<Self> {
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

/// Floats of which group `g` of a row is element `g * stride + place(row)`.
pub fn columns(
    tensor: Tensor,
    groups: usize,
    stride: usize,
    place: impl Fn(usize) -> usize + Send + Sync + 'static,
) -> Rows<f32> {
    let whole = OnceLock::new();
    Box::new(move |rows| {
        let whole = whole
            .get_or_init(|| tensor.floats(0..tensor.len()))
            .as_ref()
            .map_err(Clone::clone)?;
        Ok(gather(rows, groups, |row, group| {
            whole[group * stride + place(row)]
        }))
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
        values
            .iter_mut()
            .enumerate()
            .for_each(|(column, slot)| *slot = value(row, column));
    }
    values
}

/// The 32-bit words that `count` codes of `bits` bits are packed into.
pub fn words(count: usize, bits: u8) -> usize {
    (count * usize::from(bits)).div_ceil(32)
}

/// Splits bytes into codes of `bits` bits, the lowest first.
pub fn unpack(bytes: Vec<u8>, bits: u8) -> Vec<u8> {
    if bits == 8 {
        bytes
    } else {
        bytes
            .iter()
            .map(|byte| [byte & 15, byte >> 4])
            .collect::<Vec<_>>()
            .into_flattened()
    }
}

/// Drops what pads each row from `stored` codes down to `inputs`.
pub fn trim(codes: Vec<u8>, stored: usize, inputs: usize) -> Vec<u8> {
    if stored == inputs {
        codes
    } else {
        codes
            .chunks(stored)
            .flat_map(|row| &row[..inputs])
            .copied()
            .collect()
    }
}

/// Codes from a tensor whose rows are packed into whole elements, lowest bits first.
pub fn packed_rows(tensor: Tensor, bits: u8, inputs: usize) -> Rows<u8> {
    let width = tensor.shape[tensor.shape.len() - 1];
    let stored = width * tensor.dtype.bytes() * 8 / usize::from(bits);
    Box::new(move |rows| {
        Ok(trim(
            unpack(tensor.rows(rows, width)?, bits),
            stored,
            inputs,
        ))
    })
}

impl Quantized {
    pub fn new(form: Form, codes: Rows<u8>, scales: Scales) -> Self {
        Self {
            form,
            codes,
            scales,
            runs_on: false,
            zeros: None,
            offsets: None,
            levels: None,
            group_of_input: None,
            input_scale: None,
        }
    }

    /// Unsigned codes, around their midpoint unless there are `zeros`.
    pub fn integers(bits: u8, codes: Rows<u8>, scales: Scales, zeros: Option<Rows<u8>>) -> Self {
        let form = if zeros.is_some() {
            Form::with_zeros(bits)
        } else {
            Form::symmetric(bits)
        };
        Self {
            zeros,
            ..Self::new(form, codes, scales)
        }
    }

    pub fn into_stored(mut self, module: &Module, format: &'static str) -> Result<Option<Stored>> {
        self.group_of_input = self
            .group_of_input
            .map(|tensor| tensor.with_shape(&[module.inputs]))
            .transpose()?;
        let spec = WeightSpec {
            runs_on: self.runs_on,
            permuted: self.group_of_input.is_some(),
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
        Ok(Common {
            levels: self.levels.as_ref().map_or(Ok([0.0; 16]), |read| read())?,
            order: self
                .group_of_input
                .as_ref()
                .map(|tensor| order(tensor, spec.group))
                .transpose()?,
            input_scale: self.input_scale.as_ref().map(|read| read()).transpose()?,
        })
    }
}

/// The inputs, sorted by their groups.
fn order(tensor: &Tensor, group: usize) -> Result<Vec<u32>> {
    let groups = tensor.integers(0..tensor.len())?;
    let mut order: Vec<u32> = (0..groups.len() as u32).collect();
    // compressed-tensors writes -1 where it has not reordered.
    if groups.iter().all(|&group| group == -1) {
        return Ok(order);
    }
    order.sort_by_key(|&input| groups[input as usize]);
    if order
        .iter()
        .enumerate()
        .any(|(at, &input)| groups[input as usize] != (at / group) as i64)
    {
        bail!(
            "bad-tensor",
            "{tensor} does not put {group} inputs in each group; check group_size in the config, \
             or quantize the model again"
        );
    }
    Ok(order)
}

/// A run of integers, moved up by `shift` into unsigned codes of `bits` bits.
pub fn shifted(tensor: &Tensor, elements: Range<usize>, shift: i64, bits: u8) -> Result<Vec<u8>> {
    let outside = || {
        error!(
            "bad-tensor",
            "{tensor} holds a value that does not fit {bits} bits; quantize the model again"
        )
    };
    let codes: Vec<u8> = match (tensor.dtype.bytes(), shift) {
        (1, 0..=128) if (tensor.dtype == Dtype::I8) == (shift > 0) => tensor
            .read(elements)?
            .into_iter()
            .map(|byte| byte.wrapping_add(shift as u8))
            .collect(),
        _ => {
            let codes = tensor
                .integers(elements)?
                .into_iter()
                .map(|value| u8::try_from(value.saturating_add(shift)));
            codes
                .collect::<std::result::Result<_, _>>()
                .map_err(|_| outside())?
        }
    };
    if u32::from(codes.iter().fold(0, |all, code| all | code)) >> bits > 0 {
        Err(outside())
    } else {
        Ok(codes)
    }
}

/// A weight with one integer an element, and its zeros likewise, on the scales' grid.
pub fn plain_integers(
    grid: Grid,
    [codes, scales]: [Tensor; 2],
    zeros: Option<Tensor>,
    shift: i64,
    bits: u8,
) -> Result<Quantized> {
    let inputs = codes.shape[codes.shape.len() - 1];
    if let Some(zeros) = zeros.as_ref().filter(|zeros| zeros.len() != scales.len()) {
        return Err(misshapen(zeros, &scales.shape));
    }
    let zero = if zeros.is_some() {
        Zero::PerGroup
    } else {
        Zero::Fixed(shift as u8)
    };
    let zeros = zeros.map(|zeros| grid.rows(move |cells| shifted(&zeros, cells, shift, bits)));
    let codes: Rows<u8> =
        Box::new(move |rows| shifted(&codes, rows.start * inputs..rows.end * inputs, shift, bits));
    Ok(Quantized {
        zeros,
        ..Quantized::new(
            Form::Affine {
                bits,
                zero,
                offset: false,
            },
            codes,
            Scales::on(grid, scales)?,
        )
    })
}
