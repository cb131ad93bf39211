//! Writes the intersection of patterns that may have lookaheads as one plain pattern. derivre gives
//! their automaton, whose states are then eliminated one by one.

use std::collections::{BTreeMap, HashMap};

use llguidance::derivre::{ExprRef, Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::normalize::Refusal;
use super::pattern::{has_lookahead, lookahead};

const MAX_STATES: usize = 512;
const MAX_PATTERN_BYTES: usize = 64 << 10;
const TOO_COMPLEX: &str = "it is too complex";
/// The two states that are left at the end.
const START: usize = MAX_STATES;
const END: usize = MAX_STATES + 1;

/// The pattern that leads from one state to another.
type Edges = BTreeMap<(usize, usize), String>;

/// Builds expressions in which a byte stands for one of `letters`.
struct Builder {
    expressions: RegexBuilder,
    /// Sets of characters that no pattern tells apart. They cover all characters.
    letters: Vec<ClassUnicode>,
    anything: ExprRef,
}

pub fn to_pattern(patterns: &[Hir]) -> Result<String, Refusal> {
    let mut builder = Builder::new(patterns)?;
    let searches = patterns
        .iter()
        .map(|pattern| builder.search(pattern).map(RegexAst::ExprRef));
    let all = RegexAst::And(searches.collect::<Result<_, _>>()?);
    let all = builder.make(all)?;
    let edges = explore(builder.expressions.into_regex(all), &builder.letters)?;
    let pattern = eliminate(edges)?.ok_or("nothing matches it")?;
    Ok(format!("^{pattern}$"))
}

impl Builder {
    fn new(patterns: &[Hir]) -> Result<Self, Refusal> {
        let mut letters = vec![range('\0', char::MAX)];
        let mut pending: Vec<&Hir> = patterns.iter().collect();
        while let Some(hir) = pending.pop() {
            pending.extend(hir.kind().subs());
            for class in classes(hir) {
                letters = letters
                    .iter()
                    .flat_map(|letter| split(letter, &class))
                    .collect();
                if letters.len() > usize::from(u8::MAX) {
                    return Err(TOO_COMPLEX.into());
                }
            }
        }
        let mut expressions = RegexBuilder::new();
        let anything = RegexAst::Repeat(RegexAst::ByteSet(vec![u32::MAX; 8]).into(), 0, u32::MAX);
        let anything = expressions.mk(&anything).map_err(|_| TOO_COMPLEX)?;
        Ok(Self {
            expressions,
            letters,
            anything,
        })
    }

    fn make(&mut self, ast: RegexAst) -> Result<ExprRef, Refusal> {
        Ok(self.expressions.mk(&ast).map_err(|_| TOO_COMPLEX)?)
    }

    /// The strings that have a match anywhere.
    fn search(&mut self, pattern: &Hir) -> Result<ExprRef, Refusal> {
        let at_start = self.build(pattern, self.anything, true)?;
        let later = self.build(pattern, self.anything, false)?;
        let later = RegexAst::Concat([self.anything, later].map(RegexAst::ExprRef).into());
        self.make(RegexAst::Or(vec![RegexAst::ExprRef(at_start), later]))
    }

    /// `hir` and then `rest`, which reaches to the end of the string. So a lookahead is a condition
    /// on `rest`.
    fn build(&mut self, hir: &Hir, rest: ExprRef, is_at_start: bool) -> Result<ExprRef, Refusal> {
        let after = RegexAst::ExprRef(rest);
        if let Some((is_positive, inner)) = lookahead(hir) {
            let mut condition = RegexAst::ExprRef(self.build(inner, self.anything, is_at_start)?);
            if !is_positive {
                condition = RegexAst::Not(condition.into());
            }
            return self.make(RegexAst::And(vec![condition, after]));
        }
        let ast = match hir.kind() {
            HirKind::Empty => after,
            HirKind::Literal(_) | HirKind::Class(_) => {
                let sets = classes(hir).into_iter().map(|class| self.byte_set(&class));
                RegexAst::Concat(sets.chain([after]).collect())
            }
            HirKind::Look(Look::Start) if is_at_start => after,
            HirKind::Look(Look::End) => RegexAst::And(vec![RegexAst::EmptyString, after]),
            HirKind::Look(_) => RegexAst::NoMatch,
            HirKind::Capture(group) => return self.build(&group.sub, rest, is_at_start),
            HirKind::Concat(items) => {
                let is_empty = |item: &&Hir| {
                    lookahead(item).is_some() || item.properties().maximum_len() == Some(0)
                };
                let first = items.iter().take_while(is_empty).count();
                return items
                    .iter()
                    .enumerate()
                    .try_rfold(rest, |rest, (index, item)| {
                        self.build(item, rest, is_at_start && index <= first)
                    });
            }
            HirKind::Alternation(options) => {
                let build = |option| self.build(option, rest, is_at_start).map(RegexAst::ExprRef);
                RegexAst::Or(options.iter().map(build).collect::<Result<_, _>>()?)
            }
            HirKind::Repetition(repeat) if (repeat.min, repeat.max) == (0, Some(1)) => {
                RegexAst::Or(vec![
                    RegexAst::ExprRef(self.build(&repeat.sub, rest, is_at_start)?),
                    after,
                ])
            }
            HirKind::Repetition(repeat) => {
                if has_lookahead(&repeat.sub) || !repeat.sub.properties().look_set().is_empty() {
                    return Err("it repeats a lookahead or an anchor".into());
                }
                let once =
                    RegexAst::ExprRef(self.build(&repeat.sub, ExprRef::EMPTY_STRING, false)?);
                let max = repeat.max.unwrap_or(u32::MAX);
                RegexAst::Concat(vec![RegexAst::Repeat(once.into(), repeat.min, max), after])
            }
        };
        self.make(ast)
    }

    fn byte_set(&self, class: &ClassUnicode) -> RegexAst {
        let mut words = vec![0; 8];
        for (byte, letter) in self.letters.iter().enumerate() {
            let mut common = letter.clone();
            common.intersect(class);
            words[byte / 32] |= u32::from(!common.ranges().is_empty()) << (byte % 32);
        }
        RegexAst::ByteSet(words)
    }
}

fn range(first: char, last: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(first, last)])
}

/// One for a class, and one for each character of a literal.
fn classes(hir: &Hir) -> Vec<ClassUnicode> {
    match hir.kind() {
        HirKind::Literal(literal) => {
            let text = String::from_utf8_lossy(&literal.0);
            text.chars()
                .map(|character| range(character, character))
                .collect()
        }
        HirKind::Class(Class::Unicode(class)) => vec![class.clone()],
        HirKind::Class(Class::Bytes(class)) => {
            vec![class.to_unicode_class().unwrap_or_else(ClassUnicode::empty)]
        }
        _ => Vec::new(),
    }
}

fn split(
    letter: &ClassUnicode,
    class: &ClassUnicode,
) -> impl Iterator<Item = ClassUnicode> + use<> {
    let mut halves = [letter.clone(), letter.clone()];
    halves[0].intersect(class);
    halves[1].difference(class);
    halves.into_iter().filter(|half| !half.ranges().is_empty())
}

fn explore(mut automaton: Regex, letters: &[ClassUnicode]) -> Result<Edges, Refusal> {
    let mut states = vec![automaton.initial_state()];
    let mut indices = HashMap::from([(states[0].as_u32(), 0)]);
    let mut edges = Edges::from([((START, 0), String::new())]);
    let mut from = 0;
    while let Some(&state) = states.get(from) {
        let mut classes = BTreeMap::new();
        for (byte, letter) in (0..).zip(letters) {
            let next = automaton.transition(state, byte);
            if !next.is_dead() {
                let to = *indices.entry(next.as_u32()).or_insert_with(|| {
                    states.push(next);
                    states.len() - 1
                });
                classes
                    .entry(to)
                    .or_insert_with(ClassUnicode::empty)
                    .union(letter);
            }
        }
        if states.len() > MAX_STATES {
            return Err(TOO_COMPLEX.into());
        }
        for (to, class) in classes {
            edges.insert((from, to), Hir::class(Class::Unicode(class)).to_string());
        }
        if automaton.is_accepting(state) {
            edges.insert((from, END), String::new());
        }
        from += 1;
    }
    Ok(edges)
}

fn eliminate(mut edges: Edges) -> Result<Option<String>, Refusal> {
    while let Some(state) = cheapest(&edges) {
        let own_loop = edges.remove(&(state, state));
        let own_loop = own_loop
            .map(|pattern| format!("(?:{pattern})*"))
            .unwrap_or_default();
        let (touching, others): (Edges, Edges) = edges
            .into_iter()
            .partition(|&((from, to), _)| from == state || to == state);
        let (incoming, outgoing): (Edges, Edges) =
            touching.into_iter().partition(|&((_, to), _)| to == state);
        edges = others;
        for (&(from, _), before) in &incoming {
            for (&(_, to), after) in &outgoing {
                let mut pattern = format!("{before}{own_loop}{after}");
                if let Some(other) = edges.get(&(from, to)) {
                    pattern = format!("(?:{other}|{pattern})");
                }
                if pattern.len() > MAX_PATTERN_BYTES {
                    return Err(TOO_COMPLEX.into());
                }
                edges.insert((from, to), pattern);
            }
        }
    }
    Ok(edges.remove(&(START, END)))
}

/// The state whose removal copies the least text.
fn cheapest(edges: &Edges) -> Option<usize> {
    // For each state, the number and the length of its incoming edges, and of its outgoing ones.
    let mut totals = BTreeMap::<usize, [(usize, usize); 2]>::new();
    for (&(from, to), pattern) in edges {
        for (side, state) in [to, from].into_iter().enumerate() {
            let (count, len) = &mut totals.entry(state).or_default()[side];
            if from != to {
                *count += 1;
                *len += pattern.len();
            }
        }
    }
    let copied = |[(ins, in_len), (outs, out_len)]: [(usize, usize); 2]| {
        in_len * outs.saturating_sub(1) + out_len * ins.saturating_sub(1)
    };
    totals
        .range(..MAX_STATES)
        .min_by_key(|(_, totals)| copied(**totals))
        .map(|(&state, _)| state)
}
