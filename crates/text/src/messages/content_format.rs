//! Whether a template is given each message's content as a string or as a list of parts.

use std::collections::{HashMap, HashSet};

use minijinja::machinery::ast::{CallArg, Expr, ForLoop, Macro, Stmt};
use serde::Deserialize;

use crate::jinja::syntax::{self, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ContentFormat {
    String,
    /// A list of parts.
    OpenAi,
}

impl ContentFormat {
    pub(super) fn other(self) -> Self {
        match self {
            Self::String => Self::OpenAi,
            Self::OpenAi => Self::String,
        }
    }

    /// vLLM's rule: a template gets parts if it loops over a message's content. Many templates take
    /// both formats and render them differently, so only the same rule gives the same prompts.
    pub(super) fn detect(prepared_source: &str) -> Self {
        match syntax::parse(prepared_source) {
            Ok(tree) if loops_over_content(&syntax::nodes(&tree)) => Self::OpenAi,
            _ => Self::String,
        }
    }
}

fn loops_over_content(nodes: &[Node]) -> bool {
    let lists = names_of_messages(nodes);
    let is_list =
        |expression| name(source_of(expression)).is_some_and(|name| lists.contains(&name));
    let messages: HashSet<String> = loops(nodes)
        .filter(|each| is_list(&each.iter))
        .filter_map(|each| name(&each.target))
        .collect();
    let is_content = |expression: &Expr| {
        content_owner(source_of(expression)).is_some_and(|owner| messages.contains(&owner))
    };

    let arguments = content_arguments(nodes, is_content);
    let mut loops_in_macros = HashSet::new();
    for (statement, declaration) in macros(nodes) {
        let passed = arguments.get(declaration.name);
        let parameters = declaration
            .args
            .iter()
            .enumerate()
            .filter_map(|(index, parameter)| {
                let parameter = name(parameter)?;
                let passed = passed?;
                (passed.contains(&index.to_string()) || passed.contains(&parameter))
                    .then_some(parameter)
            });
        let parameters: HashSet<String> = parameters.collect();
        for each in loops(&syntax::nodes(statement)) {
            if name(&each.iter).is_some_and(|name| parameters.contains(&name)) {
                return true;
            }
            loops_in_macros.insert(std::ptr::from_ref(each));
        }
    }
    loops(nodes).any(|each| {
        let is_in_macro = loops_in_macros.contains(&std::ptr::from_ref(each));
        is_content(&each.iter) || !is_in_macro && name(&each.iter).as_deref() == Some("content")
    })
}

/// `messages`, and each variable or namespace attribute that is assigned some of them.
fn names_of_messages(nodes: &[Node]) -> HashSet<String> {
    let mut aliases = HashMap::<String, Vec<String>>::new();
    let mut assign = |target: String, value: &Expr| {
        if let Some(source) = name(source_of(value)) {
            aliases.entry(source).or_default().push(target);
        }
    };
    for node in nodes {
        if let Node::Statement(Stmt::Set(set)) = node
            && let Some(target) = name(&set.target)
        {
            if let Expr::Call(call) = &set.expr
                && name(&call.expr).as_deref() == Some("namespace")
            {
                for argument in &call.args {
                    if let CallArg::Kwarg(key, value) = argument {
                        assign(format!("{target}.{key}"), value);
                    }
                }
            }
            assign(target, &set.expr);
        }
    }
    let mut names = HashSet::new();
    let mut pending = vec![String::from("messages")];
    while let Some(name) = pending.pop() {
        pending.extend(aliases.remove(&name).unwrap_or_default());
        names.insert(name);
    }
    names
}

/// For each macro, the positions and the names under which it is passed a message's content.
fn content_arguments(
    nodes: &[Node],
    is_content: impl Fn(&Expr) -> bool,
) -> HashMap<String, HashSet<String>> {
    let mut arguments = HashMap::<String, HashSet<String>>::new();
    for node in nodes {
        if let Node::Expression(Expr::Call(call)) = node
            && let Some(callee) = name(&call.expr)
        {
            let passed =
                call.args
                    .iter()
                    .enumerate()
                    .filter_map(|(index, argument)| match argument {
                        CallArg::Pos(value) if is_content(value) => Some(index.to_string()),
                        CallArg::Kwarg(key, value) if is_content(value) => Some((*key).into()),
                        _ => None,
                    });
            arguments.entry(callee).or_default().extend(passed);
        }
    }
    arguments
}

fn loops<'a>(nodes: &[Node<'a>]) -> impl Iterator<Item = &'a ForLoop<'a>> {
    nodes.iter().filter_map(|node| match node {
        Node::Statement(Stmt::ForLoop(each)) => Some(&**each),
        _ => None,
    })
}

fn macros<'a>(nodes: &[Node<'a>]) -> impl Iterator<Item = (&'a Stmt<'a>, &'a Macro<'a>)> {
    nodes.iter().filter_map(|node| match node {
        Node::Statement(statement @ Stmt::Macro(declaration)) => Some((*statement, &**declaration)),
        _ => None,
    })
}

/// What an expression filters, tests or slices.
fn source_of<'a>(mut expression: &'a Expr<'a>) -> &'a Expr<'a> {
    loop {
        expression = match expression {
            Expr::Filter(filter) => match &filter.expr {
                Some(input) => input,
                None => return expression,
            },
            Expr::Test(test) => &test.expr,
            Expr::Slice(slice) => &slice.expr,
            _ => return expression,
        };
    }
}

/// `variable` or `namespace.attribute`.
fn name(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Var(variable) => Some(variable.id.into()),
        Expr::GetAttr(access) => match &access.expr {
            Expr::Var(variable) => Some(format!("{}.{}", variable.id, access.name)),
            _ => None,
        },
        _ => None,
    }
}

/// The `x` of `x.content` or `x['content']`.
fn content_owner(expression: &Expr) -> Option<String> {
    match expression {
        Expr::GetAttr(access) if access.name == "content" => name(&access.expr),
        Expr::GetItem(access) => match &access.subscript_expr {
            Expr::Const(key) if key.value.as_str() == Some("content") => name(&access.expr),
            _ => None,
        },
        _ => None,
    }
}
