//! A template's syntax tree, as a flat list.

use minijinja::Error;
use minijinja::machinery::ast::{Call, CallArg, Expr, Stmt};
use minijinja::syntax::SyntaxConfig;

#[derive(Clone, Copy)]
pub enum Node<'a> {
    Statement(&'a Stmt<'a>),
    Expression(&'a Expr<'a>),
}

pub fn config() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()
}

pub fn parse(source: &str) -> Result<Stmt<'_>, Error> {
    minijinja::machinery::parse(source, "chat", config()?)
}

/// `root` and all that it holds. A node comes before its children.
pub fn nodes<'a>(root: &'a Stmt<'a>) -> Vec<Node<'a>> {
    let mut nodes = Nodes(vec![Node::Statement(root)]);
    let mut next = 0;
    while let Some(&node) = nodes.0.get(next) {
        match node {
            Node::Statement(statement) => nodes.open_statement(statement),
            Node::Expression(expression) => nodes.open_expression(expression),
        }
        next += 1;
    }
    nodes.0
}

struct Nodes<'a>(Vec<Node<'a>>);

impl<'a> Nodes<'a> {
    fn statements(&mut self, statements: impl IntoIterator<Item = &'a Stmt<'a>>) {
        self.0.extend(statements.into_iter().map(Node::Statement));
    }

    fn expressions(&mut self, expressions: impl IntoIterator<Item = &'a Expr<'a>>) {
        self.0.extend(expressions.into_iter().map(Node::Expression));
    }

    fn arguments(&mut self, args: &'a [CallArg<'a>]) {
        self.expressions(args.iter().map(|argument| match argument {
            CallArg::Pos(value)
            | CallArg::Kwarg(_, value)
            | CallArg::PosSplat(value)
            | CallArg::KwargSplat(value) => value,
        }));
    }

    fn call(&mut self, call: &'a Call<'a>) {
        self.expressions([&call.expr]);
        self.arguments(&call.args);
    }

    fn open_statement(&mut self, statement: &'a Stmt<'a>) {
        match statement {
            Stmt::Template(template) => self.statements(&template.children),
            Stmt::EmitExpr(emit) => self.expressions([&emit.expr]),
            Stmt::ForLoop(each) => {
                self.expressions(each.filter_expr.iter().chain([&each.iter]));
                self.statements(each.body.iter().chain(&each.else_body));
            }
            Stmt::IfCond(branch) => {
                self.expressions([&branch.expr]);
                self.statements(branch.true_body.iter().chain(&branch.false_body));
            }
            Stmt::WithBlock(block) => {
                self.expressions(block.assignments.iter().map(|(_, value)| value));
                self.statements(&block.body);
            }
            Stmt::Set(set) => self.expressions([&set.expr]),
            Stmt::SetBlock(block) => {
                self.expressions(&block.filter);
                self.statements(&block.body);
            }
            Stmt::FilterBlock(block) => {
                self.expressions([&block.filter]);
                self.statements(&block.body);
            }
            Stmt::AutoEscape(block) => self.statements(&block.body),
            Stmt::Macro(declaration) => {
                self.expressions(&declaration.defaults);
                self.statements(&declaration.body);
            }
            Stmt::CallBlock(block) => {
                self.call(&block.call);
                self.statements(&block.macro_decl.body);
            }
            Stmt::Do(action) => self.call(&action.call),
            _ => {}
        }
    }

    fn open_expression(&mut self, expression: &'a Expr<'a>) {
        match expression {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(slice) => {
                self.expressions([&slice.expr]);
                self.expressions(
                    [&slice.start, &slice.stop, &slice.step]
                        .into_iter()
                        .flatten(),
                );
            }
            Expr::UnaryOp(operation) => self.expressions([&operation.expr]),
            Expr::BinOp(operation) => self.expressions([&operation.left, &operation.right]),
            Expr::Compare(chain) => {
                self.expressions(chain.ops.iter().map(|link| &link.expr).chain([&chain.expr]));
            }
            Expr::IfExpr(choice) => {
                self.expressions([&choice.test_expr, &choice.true_expr]);
                self.expressions(&choice.false_expr);
            }
            Expr::Filter(filter) => {
                self.expressions(&filter.expr);
                self.arguments(&filter.args);
            }
            Expr::Test(test) => {
                self.expressions([&test.expr]);
                self.arguments(&test.args);
            }
            Expr::GetAttr(access) => self.expressions([&access.expr]),
            Expr::GetItem(access) => self.expressions([&access.expr, &access.subscript_expr]),
            Expr::Call(call) => self.call(call),
            Expr::List(list) => self.expressions(&list.items),
            Expr::Tuple(tuple) => self.expressions(&tuple.items),
            Expr::Map(map) => self.expressions(map.keys.iter().chain(&map.values)),
        }
    }
}
