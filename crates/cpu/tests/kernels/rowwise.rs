//! Operations on some of a row's columns.

use ops::{Backend, ColumnNorm, NormKind};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use crate::{
    assert_close, cases, cpu, download, random_norm, random_values, reference_norm, tensor, widen,
};

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn norm_columns_norms_only_its_columns_with_the_bits_of_norm(
        rows in 1..11usize,
        gap in 0..20usize,
        widths in [1..70usize, 1..70usize],
        kind in select(vec![NormKind::Rms, NormKind::GemmaRms, NormKind::Layer]),
        seed: u64,
    ) {
        check_norm_columns(rows, gap, widths, kind, seed);
    }
}

fn check_norm_columns(rows: usize, gap: usize, widths: [usize; 2], kind: NormKind, seed: u64) {
    let norms = widths.map(|width| random_norm(kind, width, seed ^ 1));
    let mut parts = Vec::new();
    let mut width = gap;
    for norm in &norms {
        parts.push(ColumnNorm {
            columns: width..width + norm.weight.len(),
            norm,
        });
        width += norm.weight.len() + gap;
    }
    let values = random_values(rows * width, seed);
    let mut expected = widen(&values);
    for row in expected.chunks_mut(width) {
        for part in &parts {
            let normed = reference_norm(part.norm, &row[part.columns.clone()]);
            row[part.columns.clone()].copy_from_slice(&normed);
        }
    }
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let original = tensor(cpu, width, &values);
        let mut x = tensor(cpu, width, &values);
        cpu.norm_columns(&mut x, &parts);
        assert_close(level, &download(cpu, &x), &expected, 1e-5);

        let mut selected = tensor(cpu, width, &[]);
        let mut normed = tensor(cpu, width, &[]);
        for part in &parts {
            cpu.select_columns(&original, None, part.columns.clone(), &mut selected);
            cpu.norm(&selected, part.norm, 1, &mut normed);
            cpu.select_columns(&x, None, part.columns.clone(), &mut selected);
            assert_eq!(
                download(cpu, &selected),
                download(cpu, &normed),
                "{level:?}"
            );
        }
    }
}

#[test]
fn select_columns_takes_the_given_rows_or_all() {
    let cpu = &mut cpu(Level::available()[0], 1);
    let values: Vec<f32> = (0..12u8).map(f32::from).collect();
    let x = tensor(cpu, 4, &values);
    let mut out = tensor(cpu, 4, &[]);
    cpu.select_columns(&x, None, 1..3, &mut out);
    assert_eq!(download(cpu, &out), [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]);
    cpu.select_columns(&x, Some(&[2, 0, 2, 2]), 3..4, &mut out);
    assert_eq!(download(cpu, &out), [11.0, 3.0, 11.0, 11.0]);
    cpu.select_columns(&x, Some(&[]), 0..2, &mut out);
    assert!(download(cpu, &out).is_empty());
}
