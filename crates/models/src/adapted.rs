//! Projections with LoRA adapters. Each row of a batch may have its own, or none.

use checkpoint::LowRank;
use ops::{
    Addend, Backend, Batch, Device, Epilogue, Float, Norm, Part, Projection, Result, Stored,
};

pub struct Adapted<D: Device> {
    pub base: D::Linear,
    /// One for each of the model's adapters, of which some may leave this projection alone.
    branches: Vec<Option<Branch<D>>>,
    /// Of its addend.
    columns: usize,
}

/// The low-rank matrices of all of a projection's parts, as two projections.
struct Branch<D: Device> {
    down: D::Linear,
    up: D::Linear,
    rank: usize,
}

/// The space that the adapters of all layers share.
pub struct AdapterSpace<D: Device> {
    /// An adapter's rows of the input, and then of its product.
    rows: D::Tensor,
    low: D::Tensor,
    addends: D::Tensor,
}

/// The widest that a projection's branches need.
#[derive(Clone, Copy, Default)]
pub struct Widths {
    columns: usize,
    rank: usize,
}

impl<D: Device> AdapterSpace<D> {
    /// Gives nothing where no projection has an adapter.
    pub fn new(
        device: &mut D,
        rows: usize,
        Widths { columns, rank }: Widths,
    ) -> Result<Option<Self>> {
        let space = || {
            Ok(Self {
                rows: device.alloc_local_tensor(rows, columns)?,
                low: device.alloc_local_tensor(rows, rank)?,
                addends: device.alloc_local_tensor(rows, columns)?,
            })
        };
        (rank > 0).then(space).transpose()
    }
}

impl<D: Device> Adapted<D> {
    /// `adapters` has each adapter's matrices for each part, with the part's own rows. The result
    /// has `columns` columns.
    pub fn load(
        device: &mut D,
        projection: Projection,
        columns: usize,
        adapters: Vec<Vec<Option<LowRank>>>,
        widths: &mut Widths,
    ) -> Result<Self> {
        let Projection {
            ref parts,
            epilogue: combine,
            max_rows,
            ..
        } = projection;
        let second = if matches!(combine, Epilogue::Gate(_)) {
            columns
        } else {
            0
        };
        let mut branches = Vec::new();
        for matrices in adapters {
            let mut downs = Vec::new();
            let mut rank = 0;
            for LowRank { down, .. } in matrices.iter().flatten() {
                downs.push(Part {
                    weight: down.clone(),
                    bias: None,
                    column: rank,
                    first_input: 0,
                });
                rank += down.spec.outputs;
            }
            let mut starts = downs.iter().map(|down| down.column);
            let ups = parts
                .iter()
                .zip(matrices)
                .enumerate()
                .map(|(index, (part, own))| {
                    let own = own.and_then(|LowRank { up, .. }| Some((up, starts.next()?)));
                    Part {
                        weight: widened(own, part.weight.spec.outputs, rank),
                        bias: None,
                        column: part.column + index * second,
                        first_input: 0,
                    }
                });
            let ups = ups.collect();
            let mut plain = |parts| {
                device.load_linear(Projection {
                    parts,
                    epilogue: Epilogue::Plain,
                    gather_output: false,
                    max_rows,
                })
            };
            branches.push(if rank > 0 {
                Some(Branch {
                    down: plain(downs)?,
                    up: plain(ups)?,
                    rank,
                })
            } else {
                None
            });
            let columns = widths
                .columns
                .max(columns + second)
                .max(parts[0].weight.spec.inputs);
            *widths = Widths {
                columns,
                rank: widths.rank.max(rank),
            };
        }
        Ok(Self {
            base: device.load_linear(projection)?,
            branches,
            columns: columns + second,
        })
    }
}

/// A matrix at its first column among `rank` of them. All others are zero.
fn widened(own: Option<(Stored, usize)>, outputs: usize, rank: usize) -> Stored {
    Stored::dense([outputs, rank], Float::F32, move |rows| {
        let mut wide = vec![0.0; rows.len() * rank];
        if let Some((up, start)) = &own {
            let values = up.rows(rows).values()?;
            wide.chunks_mut(rank)
                .zip(values.chunks(up.spec.inputs))
                .for_each(|(wide, row)| wide[*start..][..row.len()].copy_from_slice(row));
        }
        Ok(wide)
    })
}

/// What a layer's projections run with.
pub struct Adapting<'a, B: Backend> {
    pub backend: &'a mut B,
    space: Option<&'a mut AdapterSpace<B>>,
    /// Each row's adapter. Empty if no row has one.
    adapters: Vec<Option<usize>>,
}

impl<'a, B: Backend> Adapting<'a, B> {
    pub fn new(backend: &'a mut B, space: Option<&'a mut AdapterSpace<B>>, batch: &Batch) -> Self {
        let has_any = batch.slices.iter().any(|slice| slice.adapter.is_some());
        Self {
            backend,
            space,
            adapters: if has_any {
                batch.rows().map(|(slice, _)| slice.adapter).collect()
            } else {
                Vec::new()
            },
        }
    }

    pub fn keep_rows(&mut self, rows: &[u32]) {
        self.adapters = rows
            .iter()
            .filter_map(|&row| self.adapters.get(row as usize).copied())
            .collect();
    }

    pub fn project(
        &mut self,
        x: &B::Tensor,
        norm: Option<&Norm<B>>,
        linear: &Adapted<B>,
        columns: usize,
        out: &mut B::Tensor,
    ) {
        let Self {
            backend,
            space,
            adapters,
        } = self;
        let mut places = vec![None; adapters.len()];
        let mut filled = 0;
        for (index, branch) in linear.branches.iter().enumerate() {
            let own: Vec<u32> = (0..adapters.len() as u32)
                .filter(|&row| adapters[row as usize] == Some(index))
                .collect();
            let (Some(branch), Some(AdapterSpace { rows, low, addends }), false) =
                (branch, space.as_deref_mut(), own.is_empty())
            else {
                continue;
            };
            backend.select_rows(x, &own, rows);
            backend.linear(rows, norm, &branch.down, branch.rank, low);
            backend.linear(low, None, &branch.up, linear.columns, rows);
            let pairs: Vec<(u32, u32)> = (0..own.len() as u32).zip(filled..).collect();
            backend.scatter_rows(rows, &pairs, addends);
            own.iter()
                .zip(filled..)
                .for_each(|(&row, place)| places[row as usize] = Some(place));
            filled += own.len() as u32;
        }
        match space.as_deref().filter(|_| filled > 0) {
            Some(space) => backend.linear_with_addend(
                x,
                norm,
                &linear.base,
                Addend {
                    values: &space.addends,
                    rows: &places,
                },
                columns,
                out,
            ),
            None => backend.linear(x, norm, &linear.base, columns, out),
        }
    }
}
