//! BPE merges for vocabularies that store none. SentencePiece and tiktoken join the pair whose
//! result ranks best, so their merges are all the ways to split each token in two.

/// Longer tokens get no merges, whose search is quadratic. Released ones have up to 128 characters.
const MAX_TOKEN_CHARS: usize = 256;

pub type Merge<'a> = [&'a str; 2];

fn splits<'a>(token: &'a str, is_token: &impl Fn(&str) -> bool) -> impl Iterator<Item = Merge<'a>> {
    let is_short = token.chars().nth(MAX_TOKEN_CHARS).is_none();
    token
        .char_indices()
        .skip(1)
        .take_while(move |_| is_short)
        .map(|(index, _)| token.split_at(index).into())
        .filter(|[left, right]: &Merge| is_token(left) && is_token(right))
}

/// `tokens` has the best first.
pub fn by_rank<'a>(
    tokens: impl Iterator<Item = &'a str>,
    is_token: impl Fn(&str) -> bool,
) -> Vec<Merge<'a>> {
    tokens.flat_map(|token| splits(token, &is_token)).collect()
}

pub fn by_score<'a>(
    tokens: impl Iterator<Item = (&'a str, f64)>,
    is_token: impl Fn(&str) -> bool,
) -> Vec<Merge<'a>> {
    let mut merges = Vec::new();
    for (token, score) in tokens {
        merges.extend(splits(token, &is_token).map(|merge| (score, merge)));
    }
    // Runs of spaces all have one score, and the leftmost pair wins. So a run grows from its start.
    merges.sort_by(|(a, [left_a, _]), (b, [left_b, _])| {
        b.total_cmp(a).then(left_b.len().cmp(&left_a.len()))
    });
    merges.into_iter().map(|(_, merge)| merge).collect()
}
