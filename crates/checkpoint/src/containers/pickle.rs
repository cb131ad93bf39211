//! Reads a pickle as data. Nothing is imported or called: a call is recorded as its name and
//! arguments, and a name that is not on the caller's list ends the read.

use std::collections::HashMap;

/// A large model's state dict has a few hundred thousand.
const MAX_NODES: usize = 4_000_000;

/// Nodes refer to each other by index, so sharing and cycles cost nothing, and nothing recurses.
pub type Id = usize;

#[derive(Debug, PartialEq)]
pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// `module.name`.
    Global(String),
    /// A list or a tuple.
    List(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// A reference to something stored outside the pickle.
    Persistent(Id),
}

#[derive(Debug, PartialEq)]
pub enum Fault {
    Forbidden(String),
    Malformed(String),
}

#[derive(Debug)]
pub struct Pickle {
    pub nodes: Vec<Node>,
    pub root: Id,
}

struct Machine<'a, 'b> {
    input: &'a mut &'b [u8],
    is_allowed: fn(&str) -> bool,
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed<T>(cause: &str) -> Result<T, Fault> {
    Err(Fault::Malformed(cause.into()))
}

impl Pickle {
    /// Reads one pickle off the front of `input`.
    pub fn read(input: &mut &[u8], is_allowed: fn(&str) -> bool) -> Result<Self, Fault> {
        let mut machine = Machine {
            input,
            is_allowed,
            nodes: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        loop {
            if [
                machine.nodes.len(),
                machine.stack.len(),
                machine.marks.len(),
                machine.memo.len(),
            ]
            .iter()
            .any(|&len| len > MAX_NODES)
            {
                return malformed(&format!("it has more than {MAX_NODES} objects"));
            }
            match machine.take(1)?[0] {
                b'.' => {
                    return Ok(Self {
                        root: machine.pop()?,
                        nodes: machine.nodes,
                    });
                }
                opcode => machine.step(opcode)?,
            }
        }
    }
}

impl<'b> Machine<'_, 'b> {
    fn take(&mut self, len: u64) -> Result<&'b [u8], Fault> {
        self.input
            .split_off(..len as usize)
            .map_or_else(|| malformed("it ends early"), Ok)
    }

    fn unsigned(&mut self, len: u64) -> Result<u64, Fault> {
        Ok(self
            .take(len)?
            .iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The low 64 bits of a signed integer.
    fn signed(&mut self, len: u64) -> Result<Node, Fault> {
        let bytes = self.take(len)?;
        let sign = -i64::from(bytes.last().is_some_and(|&last| last >= 0x80));
        Ok(Node::Int(
            bytes
                .iter()
                .rev()
                .fold(sign, |number, &byte| number << 8 | i64::from(byte)),
        ))
    }

    fn text(&mut self, len_bytes: u64) -> Result<Node, Fault> {
        let len = self.unsigned(len_bytes)?;
        Ok(Node::Text(String::from_utf8_lossy(self.take(len)?).into()))
    }

    fn line(&mut self) -> Result<String, Fault> {
        let len = self
            .input
            .iter()
            .position(|&byte| byte == b'\n')
            .unwrap_or(self.input.len());
        Ok(String::from_utf8_lossy(&self.take(len as u64 + 1)?[..len]).into())
    }

    fn pop(&mut self) -> Result<Id, Fault> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        self.stack.len().checked_sub(count).map_or_else(
            || malformed("its stack runs out"),
            |start| Ok(self.stack.split_off(start)),
        )
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>, Fault> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        mark.map_or_else(
            || malformed("it lacks a mark"),
            |mark| Ok(self.stack.split_off(mark)),
        )
    }

    fn top(&self) -> Result<Id, Fault> {
        self.stack
            .last()
            .map_or_else(|| malformed("its stack runs out"), |&top| Ok(top))
    }

    fn global(&self, module: &str, name: &str) -> Result<Node, Fault> {
        let name = format!("{:.200}.{name:.200}", module);
        if (self.is_allowed)(&name) {
            Ok(Node::Global(name))
        } else {
            Err(Fault::Forbidden(name))
        }
    }

    /// Adds items, or keys and values in turn, to the container on top of the stack.
    fn extend(&mut self, items: Vec<Id>) -> Result<(), Fault> {
        let top = self.top()?;
        match &mut self.nodes[top] {
            Node::List(list) => list.extend(items),
            Node::Dict(pairs) if items.len().is_multiple_of(2) => {
                pairs.extend(items.chunks(2).map(|pair| (pair[0], pair[1])))
            }
            _ => return malformed("it adds items to something that holds none"),
        }
        Ok(())
    }

    fn step(&mut self, opcode: u8) -> Result<(), Fault> {
        let node = match opcode {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(opcode == 0x88),
            b'K' => Node::Int(self.unsigned(1)? as i64),
            b'M' => Node::Int(self.unsigned(2)? as i64),
            b'J' => self.signed(4)?,
            0x8a => self.unsigned(1).and_then(|len| self.signed(len))?,
            b'G' => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            b'U' | b'C' | 0x8c => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            b']' | b')' => Node::List(Vec::new()),
            b't' | b'l' => Node::List(self.pop_marked()?),
            0x85..=0x87 => Node::List(self.pop_many(usize::from(opcode - 0x84))?),
            b'}' => Node::Dict(Vec::new()),
            b'Q' => Node::Persistent(self.pop()?),
            b'c' | b'i' => {
                let module = self.line()?;
                let name = self.line()?;
                let global = self.global(&module, &name)?;
                if opcode == b'i' {
                    return malformed(
                        "it makes an instance by a protocol that torch does not write",
                    );
                } else {
                    global
                }
            }
            0x93 => match self
                .pop_many(2)?
                .iter()
                .map(|&id| &self.nodes[id])
                .collect::<Vec<_>>()[..]
            {
                [Node::Text(module), Node::Text(name)] => self.global(module, name)?,
                _ => return malformed("a global's name is not text"),
            },
            b'R' | 0x81 => match (self.pop()?, self.pop()?) {
                (_, callee) if matches!(&self.nodes[callee], Node::Global(name) if name == "collections.OrderedDict") => {
                    Node::Dict(Vec::new())
                }
                (arguments, callee) => Node::Call {
                    callee,
                    arguments,
                    state: None,
                },
            },
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    /// The opcodes that make no new object.
    fn rearrange(&mut self, opcode: u8) -> Result<(), Fault> {
        match opcode {
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'q' | b'r' | 0x94 => {
                let slot = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.unsigned(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(slot, self.top()?);
            }
            b'h' | b'j' => {
                let slot = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(
                    *self
                        .memo
                        .get(&slot)
                        .map_or_else(|| malformed("it recalls what it never stored"), Ok)?,
                );
            }
            b'a' | b's' => self
                .pop_many(if opcode == b'a' { 1 } else { 2 })
                .and_then(|items| self.extend(items))?,
            b'e' | b'u' => self.pop_marked().and_then(|items| self.extend(items))?,
            b'b' => {
                let new = self.pop()?;
                let top = self.top()?;
                if let Node::Call { state, .. } = &mut self.nodes[top] {
                    *state = Some(new);
                }
            }
            _ => {
                return malformed(&format!(
                    "it has the opcode {opcode:#04x}, which torch does not write"
                ));
            }
        }
        Ok(())
    }
}
