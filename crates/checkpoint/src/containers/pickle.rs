//! Reads a Python pickle as data. Nothing is imported or called: a call is recorded as its name
//! and arguments, and a global that is not on the caller's allowlist is an error.

use std::collections::HashMap;

/// A large model's state dict has a few hundred thousand.
const MAX_NODES: usize = 4_000_000;

/// The opcodes that `torch.save` writes, named as in Python's `pickletools`.
mod op {
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const BINBYTES: u8 = b'B';
    pub const BINFLOAT: u8 = b'G';
    pub const BINGET: u8 = b'h';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const BINPERSID: u8 = b'Q';
    pub const BINPUT: u8 = b'q';
    pub const BINSTRING: u8 = b'T';
    pub const BINUNICODE: u8 = b'X';
    pub const BUILD: u8 = b'b';
    pub const EMPTY_DICT: u8 = b'}';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const FRAME: u8 = 0x95;
    pub const GLOBAL: u8 = b'c';
    pub const INST: u8 = b'i';
    pub const LIST: u8 = b'l';
    pub const LONG1: u8 = 0x8a;
    pub const LONG_BINGET: u8 = b'j';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MARK: u8 = b'(';
    pub const MEMOIZE: u8 = 0x94;
    pub const NEWFALSE: u8 = 0x89;
    pub const NEWOBJ: u8 = 0x81;
    pub const NEWTRUE: u8 = 0x88;
    pub const NONE: u8 = b'N';
    pub const POP: u8 = b'0';
    pub const PROTO: u8 = 0x80;
    pub const REDUCE: u8 = b'R';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const STOP: u8 = b'.';
    pub const TUPLE: u8 = b't';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
}

/// Nodes refer to each other by index, so sharing and cycles cost nothing, and nothing recurses.
pub type NodeId = usize;

#[derive(Debug, PartialEq)]
pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// A `bytes` object. No format reads its contents.
    Bytes,
    /// `module.name`.
    Global(String),
    /// A list or a tuple.
    List(Vec<NodeId>),
    Dict(Vec<(NodeId, NodeId)>),
    Call {
        callee: NodeId,
        arguments: NodeId,
        state: Option<NodeId>,
    },
    /// A persistent id, which refers to something stored outside the pickle.
    Persistent(NodeId),
}

#[derive(Debug, PartialEq)]
pub enum PickleError {
    /// It uses this global, which is not on the allowlist.
    Forbidden(String),
    Malformed(String),
}

type Result<T> = std::result::Result<T, PickleError>;

#[derive(Debug)]
pub struct Pickle {
    pub nodes: Vec<Node>,
    pub root: NodeId,
}

struct Unpickler<'a, 'b> {
    input: &'a mut &'b [u8],
    is_allowed: fn(&str) -> bool,
    nodes: Vec<Node>,
    stack: Vec<NodeId>,
    marks: Vec<usize>,
    memo: HashMap<u64, NodeId>,
}

pub fn malformed(cause: impl ToString) -> PickleError {
    PickleError::Malformed(cause.to_string())
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| malformed("it has a string that is not UTF-8"))
}

impl Pickle {
    /// Reads one pickle off the front of `input`.
    pub fn read(input: &mut &[u8], is_allowed: fn(&str) -> bool) -> Result<Self> {
        let mut unpickler = Unpickler {
            input,
            is_allowed,
            nodes: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        loop {
            unpickler.check_size()?;
            match unpickler.take(1)?[0] {
                op::STOP => {
                    return Ok(Self {
                        root: unpickler.pop()?,
                        nodes: unpickler.nodes,
                    });
                }
                opcode => unpickler.step(opcode)?,
            }
        }
    }
}

impl<'b> Unpickler<'_, 'b> {
    fn check_size(&self) -> Result<()> {
        let lens = [
            self.nodes.len(),
            self.stack.len(),
            self.marks.len(),
            self.memo.len(),
        ];
        if lens.iter().any(|&len| len > MAX_NODES) {
            return Err(malformed(format!("it has more than {MAX_NODES} objects")));
        }
        Ok(())
    }

    fn take(&mut self, len: u64) -> Result<&'b [u8]> {
        self.input
            .split_off(..len as usize)
            .ok_or_else(|| malformed("it ends early"))
    }

    /// Takes a length of `prefix_len` bytes, and then that many bytes.
    fn take_prefixed(&mut self, prefix_len: u64) -> Result<&'b [u8]> {
        let len = self.unsigned(prefix_len)?;
        self.take(len)
    }

    fn unsigned(&mut self, len: u64) -> Result<u64> {
        let bytes = self.take(len)?;
        Ok(bytes
            .iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The low 64 bits of a signed integer.
    fn signed(&mut self, len: u64) -> Result<i64> {
        let bytes = self.take(len)?;
        let is_negative = bytes.last().is_some_and(|&last| last >= 0x80);
        let sign = if is_negative { -1 } else { 0 };
        Ok(bytes
            .iter()
            .rev()
            .fold(sign, |number, &byte| number << 8 | i64::from(byte)))
    }

    fn text(&mut self, prefix_len: u64) -> Result<Node> {
        Ok(Node::Text(utf8(self.take_prefixed(prefix_len)?)?.into()))
    }

    fn bytes(&mut self, prefix_len: u64) -> Result<Node> {
        self.take_prefixed(prefix_len)?;
        Ok(Node::Bytes)
    }

    fn line(&mut self) -> Result<&'b str> {
        let newline = self.input.iter().position(|&byte| byte == b'\n');
        let len = newline.unwrap_or(self.input.len());
        utf8(&self.take(len as u64 + 1)?[..len])
    }

    fn pop(&mut self) -> Result<NodeId> {
        self.stack
            .pop()
            .ok_or_else(|| malformed("its stack runs out"))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<NodeId>> {
        match self.stack.len().checked_sub(count) {
            Some(start) => Ok(self.stack.split_off(start)),
            None => Err(malformed("its stack runs out")),
        }
    }

    fn pop_to_mark(&mut self) -> Result<Vec<NodeId>> {
        match self.marks.pop() {
            Some(mark) if mark <= self.stack.len() => Ok(self.stack.split_off(mark)),
            _ => Err(malformed("it lacks a mark")),
        }
    }

    fn top(&self) -> Result<NodeId> {
        self.stack
            .last()
            .copied()
            .ok_or_else(|| malformed("its stack runs out"))
    }

    fn global(&self, module: &str, name: &str) -> Result<Node> {
        let name = format!("{module:.200}.{name:.200}");
        if (self.is_allowed)(&name) {
            Ok(Node::Global(name))
        } else {
            Err(PickleError::Forbidden(name))
        }
    }

    fn global_from_lines(&mut self) -> Result<Node> {
        let module = self.line()?;
        let name = self.line()?;
        self.global(module, name)
    }

    fn global_from_stack(&mut self) -> Result<Node> {
        let name = self.pop()?;
        let module = self.pop()?;
        match (&self.nodes[module], &self.nodes[name]) {
            (Node::Text(module), Node::Text(name)) => self.global(module, name),
            _ => Err(malformed("a global's name is not text")),
        }
    }

    fn call(&mut self) -> Result<Node> {
        let arguments = self.pop()?;
        let callee = self.pop()?;
        Ok(match &self.nodes[callee] {
            Node::Global(name) if name == "collections.OrderedDict" => Node::Dict(Vec::new()),
            _ => Node::Call {
                callee,
                arguments,
                state: None,
            },
        })
    }

    /// Adds items, or alternating keys and values, to the container on top of the stack.
    fn extend(&mut self, items: Vec<NodeId>) -> Result<()> {
        let top = self.top()?;
        match &mut self.nodes[top] {
            Node::List(list) => list.extend(items),
            Node::Dict(pairs) if items.len().is_multiple_of(2) => {
                pairs.extend(items.chunks(2).map(|pair| (pair[0], pair[1])))
            }
            _ => return Err(malformed("it adds items to something that holds none")),
        }
        Ok(())
    }

    fn step(&mut self, opcode: u8) -> Result<()> {
        let node = match opcode {
            op::NONE => Node::None,
            op::NEWTRUE => Node::Bool(true),
            op::NEWFALSE => Node::Bool(false),
            op::BININT1 => Node::Int(self.unsigned(1)? as i64),
            op::BININT2 => Node::Int(self.unsigned(2)? as i64),
            op::BININT => Node::Int(self.signed(4)?),
            op::LONG1 => {
                let len = self.unsigned(1)?;
                Node::Int(self.signed(len)?)
            }
            op::BINFLOAT => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => self.text(1)?,
            op::BINUNICODE | op::BINSTRING => self.text(4)?,
            op::SHORT_BINBYTES => self.bytes(1)?,
            op::BINBYTES => self.bytes(4)?,
            op::EMPTY_LIST | op::EMPTY_TUPLE => Node::List(Vec::new()),
            op::LIST | op::TUPLE => Node::List(self.pop_to_mark()?),
            op::TUPLE1 => Node::List(self.pop_many(1)?),
            op::TUPLE2 => Node::List(self.pop_many(2)?),
            op::TUPLE3 => Node::List(self.pop_many(3)?),
            op::EMPTY_DICT => Node::Dict(Vec::new()),
            op::BINPERSID => Node::Persistent(self.pop()?),
            op::GLOBAL => self.global_from_lines()?,
            op::STACK_GLOBAL => self.global_from_stack()?,
            op::INST => {
                // A forbidden class is the more useful error.
                self.global_from_lines()?;
                return Err(malformed(
                    "it makes an instance by a protocol that torch does not write",
                ));
            }
            op::REDUCE | op::NEWOBJ => self.call()?,
            _ => return self.step_without_node(opcode),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    /// Runs an opcode that makes no new object.
    fn step_without_node(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => _ = self.take(1)?,
            op::FRAME => _ = self.take(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => _ = self.pop()?,
            op::BINPUT | op::LONG_BINPUT | op::MEMOIZE => {
                let slot = match opcode {
                    op::BINPUT => self.unsigned(1)?,
                    op::LONG_BINPUT => self.unsigned(4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(slot, self.top()?);
            }
            op::BINGET | op::LONG_BINGET => {
                let slot = self.unsigned(if opcode == op::BINGET { 1 } else { 4 })?;
                let Some(&id) = self.memo.get(&slot) else {
                    return Err(malformed("it recalls what it never stored"));
                };
                self.stack.push(id);
            }
            op::APPEND | op::SETITEM => {
                let items = self.pop_many(if opcode == op::APPEND { 1 } else { 2 })?;
                self.extend(items)?;
            }
            op::APPENDS | op::SETITEMS => {
                let items = self.pop_to_mark()?;
                self.extend(items)?;
            }
            op::BUILD => {
                let new_state = self.pop()?;
                let top = self.top()?;
                if let Node::Call { state, .. } = &mut self.nodes[top] {
                    *state = Some(new_state);
                }
            }
            _ => {
                let cause = format!("it has the opcode {opcode:#04x}, which torch does not write");
                return Err(malformed(cause));
            }
        }
        Ok(())
    }
}
