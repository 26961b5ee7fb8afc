//! Letting the user see what the model will learn, and what it writes.

use candle_lightning::Result;

use crate::text::{Corpus, Formatter};

/// Of a longer text, this many characters are shown at either end.
const EDGE_CHARS: usize = 200;
/// Of a longer chat, this many stretches that count or do not are shown at either end.
const EDGE_STRETCHES: usize = 4;

/// The text without its middle, if it is long.
pub(super) fn abridged(text: &str) -> String {
    let head = text.char_indices().nth(EDGE_CHARS).map_or(text.len(), |(at, _)| at);
    let tail = text.char_indices().nth_back(EDGE_CHARS).map_or(0, |(at, _)| at);
    if head < tail { format!("{} […] {}", &text[..head], &text[tail..]) } else { text.into() }
}

/// The first sample with the tokens that count marked, and the share of all tokens that do.
pub(super) fn what_counts(corpus: &Corpus, formatter: &Formatter) -> Result<String> {
    let mut stretches = Vec::new();
    for (ids, counts) in corpus.row(0)?[0].stretches() {
        let text = abridged(&formatter.decode_all(ids)?);
        stretches.push(if counts { format!("⟦{text}⟧") } else { text });
    }
    if stretches.len() > 2 * EDGE_STRETCHES {
        stretches.splice(EDGE_STRETCHES..stretches.len() - EDGE_STRETCHES, [" […] ".into()]);
    }
    let (counted, tokens) = (corpus.counted(), corpus.lengths().into_iter().sum::<usize>());
    Ok(format!(
        "{counted} of the {tokens} training tokens count ({:.1}%). In the first sample those are ⟦marked⟧:\n{}",
        100. * counted as f64 / tokens as f64,
        stretches.concat().trim_end()
    ))
}
