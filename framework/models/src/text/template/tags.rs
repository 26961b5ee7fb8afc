//! The tags in a template's source, and the calls that we add to them so that a rendering can be traced.

use std::ops::Range;

/// The variable through which a template reports to its [`Tracer`](super::trace::Tracer).
pub(super) const TRACER: &str = "__tracer";
/// The filter that `{% generation %}` blocks go through.
pub(super) const MARK_FILTER: &str = "__generation";

/// A `{{ … }}` or a `{% … %}`.
pub(super) struct Tag {
    is_statement: bool,
    /// Without the delimiters, the marks that control white space, and the spaces around it.
    code: Range<usize>,
    /// The bytes of its code that are neither in strings nor white space.
    pub size: usize,
}

/// Those outside comments and raw blocks, up to one that is never closed.
pub(super) fn tags(source: &str) -> Vec<Tag> {
    let mut tags = Vec::new();
    let mut at = 0;
    while let Some(found) = source[at..].find('{') {
        at += found + 1;
        let skip_to = |end: &str| source[at..].find(end).map_or(source.len(), |len| at + len);
        match source.as_bytes().get(at) {
            Some(b'#') => at = skip_to("#}"),
            Some(&kind @ (b'{' | b'%')) => {
                let (tag, end) = read_tag(source, at + 1, kind == b'%');
                let is_raw = tag.is_statement && &source[tag.code.clone()] == "raw";
                at = if is_raw { skip_to("endraw") } else { end };
                tags.push(tag);
            }
            _ => {}
        }
    }
    tags
}

/// The tag whose delimiter ends at `start`, and where its closing one is.
fn read_tag(source: &str, start: usize, is_statement: bool) -> (Tag, usize) {
    let closer: &[u8] = if is_statement { b"%}" } else { b"}}" };
    let bytes = source.as_bytes();
    let (mut at, mut size, mut braces) = (start, 0, 0usize);
    let mut quote = None;
    while at < bytes.len() && (quote.is_some() || braces > 0 || !bytes[at..].starts_with(closer)) {
        match (quote, bytes[at]) {
            (Some(_), b'\\') => at += 1,
            (Some(open), byte) => quote = quote.filter(|_| byte != open),
            (None, byte @ (b'"' | b'\'')) => quote = Some(byte),
            (None, byte) => {
                braces = (braces + usize::from(byte == b'{')).saturating_sub((byte == b'}').into());
                size += usize::from(!byte.is_ascii_whitespace());
            }
        }
        at += 1;
    }
    let end = at.min(bytes.len());
    let is_padding = |mark: char| mark.is_whitespace() || mark == '-' || mark == '+';
    let from_code = source[start..end].trim_start_matches(is_padding);
    let code_start = end - from_code.len();
    let code = code_start..code_start + from_code.trim_end_matches(is_padding).len();
    (Tag { is_statement, code, size }, end)
}

/// A template that reports its loops and its `{% generation %}` blocks.
pub(super) struct Instrumented {
    pub source: String,
    pub has_generation_marks: bool,
}

/// The calls go inside the tags' own delimiters and print nothing, so the text and the line numbers stay the same.
pub(super) fn instrument(source: &str, tags: &[Tag]) -> Instrumented {
    let mut result = Instrumented { source: String::new(), has_generation_marks: false };
    let mut copied = 0;
    for tag in tags.iter().filter(|tag| tag.is_statement) {
        let code = &source[tag.code.clone()];
        let report = |call: &str| format!("if {TRACER}.{call} %}}{{% endif");
        let replacement = match code {
            // As in `transformers`, what is set within the block stays there.
            "generation" => format!("with %}}{{% filter {MARK_FILTER}({TRACER})"),
            "endgeneration" => "endfilter %}{% endwith".into(),
            "endfor" => format!("endfor %}}{{% {}", report("close()")),
            _ if let Some(variables) = loop_variables(code) => {
                let (open, enter) = (report("open()"), report(&format!("enter({variables})")));
                format!("{open} %}}{{% {code} %}}{{% {enter}")
            }
            // minijinja's macros see a namespace from outside only if they also read it.
            _ if let Some(namespace) = assigned_namespace(code) => {
                format!("if {namespace} %}}{{% endif %}}{{% {code}")
            }
            _ => continue,
        };
        result.has_generation_marks |= code == "generation";
        result.source.extend([&source[copied..tag.code.start], &replacement]);
        copied = tag.code.end;
    }
    result.source.push_str(&source[copied..]);
    result
}

/// What stands between `for` and `in`, if this is the `code` of a loop.
fn loop_variables(code: &str) -> Option<String> {
    let mut words = code.split(|mark: char| !mark.is_alphanumeric() && mark != '_');
    (words.next() == Some("for")).then(|| {
        let variables = words.filter(|word| !word.is_empty()).take_while(|&word| word != "in");
        Vec::from_iter(variables).join(", ")
    })
}

/// `name`, if the `code` is like `set name.field = 1`.
fn assigned_namespace(code: &str) -> Option<&str> {
    let (name, _) = code.strip_prefix("set ")?.split_once('.')?;
    Some(name.trim()).filter(|name| name.chars().all(|mark| mark.is_alphanumeric() || mark == '_'))
}
