//! Python's way of passing arguments: each by position or by name.

use minijinja::value::{Kwargs, Value};
use minijinja::{Error, ErrorKind};

use super::failure;

/// An argument, which may have been left out.
#[derive(Default)]
pub struct Argument(pub Option<Value>);

/// Separates the positional arguments from the named ones.
pub fn split(args: &[Value]) -> Result<(&[Value], Kwargs), Error> {
    match args.split_last() {
        Some((last, positional)) if last.is_kwargs() => Ok((positional, last.clone().try_into()?)),
        _ => Ok((args, Kwargs::from_iter([] as [(&str, Value); 0]))),
    }
}

pub fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Argument; N], Error> {
    let (positional, named) = split(args)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let bound = std::array::from_fn(|index| {
        let by_name = || named.get(names[index]).ok();
        Argument(positional.get(index).cloned().or_else(by_name))
    });
    named.assert_all_used()?;
    Ok(bound)
}

impl Argument {
    /// `None` is most parameters' default.
    pub fn given(&self) -> Option<&Value> {
        self.0.as_ref().filter(|value| !value.is_none())
    }

    pub fn required(&self) -> Result<&Value, Error> {
        self.0.as_ref().ok_or(ErrorKind::MissingArgument.into())
    }

    pub fn is_true(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    pub fn optional_text(&self) -> Result<Option<&str>, Error> {
        self.given().map(text).transpose()
    }

    pub fn text(&self) -> Result<&str, Error> {
        text(self.required()?)
    }

    pub fn integer(&self) -> Result<Option<i64>, Error> {
        self.given().cloned().map(i64::try_from).transpose()
    }

    /// A width or a length. A negative one is zero.
    pub fn size_or(&self, default: usize) -> Result<usize, Error> {
        let size = |integer| usize::try_from(integer).unwrap_or(0);
        Ok(self.integer()?.map_or(default, size))
    }
}

pub fn text(value: &Value) -> Result<&str, Error> {
    let wrong = || failure(format!("expected a string, not {}", value.kind()));
    value.as_str().ok_or_else(wrong)
}
