//! Rewrites a template's source where MiniJinja would not read it as Jinja does. Its operators
//! cannot be redefined, so those that differ become filters.

use std::collections::HashSet;
use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::ast::{BinOp, BinOpKind, Expr, Spanned};

use super::syntax::{self, Node};

pub fn prepare(source: &str) -> Result<String, Error> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    rewrite_operators(&unmark_generation(&source))
}

/// Turns the `generation` block, which only marks text, into a plain one.
fn unmark_generation(source: &str) -> String {
    let pieces = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece
            .split("%}")
            .next()
            .unwrap_or_default()
            .trim_matches(['-', '+', ' ', '\n']);
        match tag {
            "generation" if index > 0 => piece.replacen(tag, "if true", 1),
            "endgeneration" if index > 0 => piece.replacen(tag, "endif", 1),
            _ => piece.into(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

fn rewrite_operators(source: &str) -> Result<String, Error> {
    let tree = syntax::parse(source)?;
    let mut rewriter = Rewriter {
        source,
        edits: Vec::new(),
        markup: HashSet::new(),
    };
    // Operands come first, so that brackets which close at one place do so from the inside out.
    for node in syntax::nodes(&tree).into_iter().rev() {
        if let Node::Expression(expression) = node {
            rewriter.visit(expression);
        }
    }
    rewriter.edits.sort_by_key(|(range, _)| range.start);
    let mut out = String::new();
    let mut end = 0;
    for (range, text) in rewriter.edits {
        out.extend([&source[end..range.start], text]);
        end = range.end;
    }
    Ok(out + &source[end..])
}

struct Rewriter<'a> {
    source: &'a str,
    edits: Vec<(Range<usize>, &'static str)>,
    /// The expressions that give Python's `Markup`, which escapes any string that is added to it.
    markup: HashSet<*const Expr<'a>>,
}

impl<'a> Rewriter<'a> {
    fn visit(&mut self, expression: &Expr<'a>) {
        let is_markup = match expression {
            Expr::Filter(filter) => matches!(filter.name, "safe" | "escape" | "e"),
            Expr::BinOp(operation) => self.visit_operation(operation),
            _ => false,
        };
        if is_markup {
            self.markup.insert(expression);
        }
    }

    /// Returns whether the result is `Markup`.
    fn visit_operation(&mut self, operation: &Spanned<BinOp<'a>>) -> bool {
        let operands = [&operation.left, &operation.right];
        let is_markup = operands.map(|operand| self.markup.contains(&std::ptr::from_ref(operand)));
        match operation.op {
            BinOpKind::Rem => {
                let [left, right] = self.operand_ranges(operation, '%');
                self.insert(left.start, "(");
                self.edits.push((left.end..right.start, ")|modulo("));
                self.insert(right.end, ")");
            }
            BinOpKind::Concat => {
                let is_wrapped = operands.map(|operand| !is_string(operand));
                self.wrap_operands(operation, '~', is_wrapped, ")|string");
            }
            BinOpKind::Add if is_markup.contains(&true) => {
                let is_wrapped = is_markup.map(|is_markup| !is_markup);
                self.wrap_operands(operation, '+', is_wrapped, ")|escape");
                return true;
            }
            _ => {}
        }
        false
    }

    fn wrap_operands(
        &mut self,
        operation: &Spanned<BinOp>,
        operator: char,
        is_wrapped: [bool; 2],
        closer: &'static str,
    ) {
        for (range, is_wrapped) in self
            .operand_ranges(operation, operator)
            .into_iter()
            .zip(is_wrapped)
        {
            if is_wrapped {
                self.insert(range.start, "(");
                self.insert(range.end, closer);
            }
        }
    }

    /// All that is before the operator, and all that is after it. An operand's own span may leave
    /// out its brackets and its start.
    fn operand_ranges(&self, operation: &Spanned<BinOp>, operator: char) -> [Range<usize>; 2] {
        let span = operation.span();
        let left_end = operation.left.span().end_offset as usize;
        let operator = left_end + self.source[left_end..].find(operator).unwrap_or(0);
        [
            span.start_offset as usize..operator,
            operator + 1..span.end_offset as usize,
        ]
    }

    fn insert(&mut self, offset: usize, text: &'static str) {
        self.edits.push((offset..offset, text));
    }
}

fn is_string(expression: &Expr) -> bool {
    match expression {
        Expr::Const(constant) => constant.value.as_str().is_some(),
        Expr::BinOp(operation) => matches!(operation.op, BinOpKind::Concat),
        Expr::Filter(filter) => matches!(filter.name, "string" | "tojson" | "trim" | "join"),
        _ => false,
    }
}
