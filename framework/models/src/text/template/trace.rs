//! Which message a template was at when it wrote each part of its text.
//!
//! Templates loop over the messages. Each loop reports its iterations to a [`Tracer`], which notes how much has
//! been written by then. So one rendering of the chat, as the user wrote it, tells where every message is.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use minijinja::value::{Enumerator, Object, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::Value as Json;

use super::values::to_jinja;

/// A chat's text, and where its parts are in that.
#[derive(Debug, Default)]
pub(in crate::text) struct Rendering {
    pub text: String,
    /// In their order in the text. None is empty, and a message may have several.
    pub stretches: Vec<Stretch>,
    /// What `{% generation %}` blocks have written, if the template has any, and each has gone straight into the text.
    pub marks: Option<Vec<Range<usize>>>,
    pub has_read_tools: bool,
    /// Whether it has taken a content's list of parts for a text, and so written it as Python would print it.
    pub has_printed_parts: bool,
}

/// Bytes that the template wrote while it was at one part of the chat.
#[derive(Clone, Debug)]
pub(in crate::text) struct Stretch {
    pub part: Part,
    pub bytes: Range<usize>,
}

/// Within one part, a loop can hand over only to a later one: an answer may go on to the results of its calls,
/// but a result that looks up its call is still a result.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(in crate::text) enum Part {
    /// What is around the messages, such as the tools and the generation prompt.
    Frame,
    Message(usize),
    /// One of the `tool_responses` that Gemma takes within an answer.
    ToolResponse,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tracer(Arc<Mutex<Trace>>);

#[derive(Debug, Default)]
struct Trace {
    text: Vec<u8>,
    roles: Vec<Value>,
    /// Those that are running, from the outermost.
    loops: Vec<Loop>,
    /// Each ends where the next starts.
    starts: Vec<Start>,
    marks: Vec<Mark>,
    has_read_tools: bool,
    has_printed_parts: bool,
}

/// What a `{% generation %}` block has made.
#[derive(Debug)]
struct Mark {
    text: String,
    /// Where it is written, unless the block is within a macro.
    at: usize,
}

#[derive(Clone, Copy, Debug)]
struct Start {
    part: Part,
    at: usize,
}

#[derive(Debug)]
struct Loop {
    /// Where the template was before the loop.
    outer: Part,
    /// The message after that of the latest iteration.
    next_message: usize,
    /// An iteration over numbers is for the first message that it reads. Until then, this is its place in `starts`.
    undecided: Option<usize>,
}

/// An object of the chat that knows which part it is, and reports when it is read.
#[derive(Debug)]
struct Traced {
    fields: Value,
    part: Part,
    tracer: Tracer,
}

/// An item of a content that is a list. It reports when it is printed.
#[derive(Debug)]
struct ContentPart {
    fields: Value,
    tracer: Tracer,
}

impl Tracer {
    fn trace(&self) -> MutexGuard<'_, Trace> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The template's `messages`.
    pub fn messages(&self, messages: &[Json]) -> Value {
        self.trace().roles = messages.iter().map(|message| to_jinja(&message["role"])).collect();
        let field = |(key, value): (&String, &Json)| match key.as_str() {
            "tool_responses" => (key.clone(), self.list(value, Part::ToolResponse)),
            "content" if value[0]["text"].is_string() => {
                let parts = value.as_array().into_iter().flatten();
                let part = |part| {
                    Value::from_object(ContentPart { fields: to_jinja(part), tracer: self.clone() })
                };
                (key.clone(), parts.map(part).collect())
            }
            _ => (key.clone(), to_jinja(value)),
        };
        let message = |(index, message): (usize, &Json)| match message.as_object() {
            Some(fields) => {
                self.traced(Value::from_pairs(fields.iter().map(field)), Part::Message(index))
            }
            None => to_jinja(message),
        };
        messages.iter().enumerate().map(message).collect()
    }

    /// The template's `tools`.
    pub fn tools(&self, tools: &Json) -> Value {
        self.list(tools, Part::Frame)
    }

    fn list(&self, list: &Json, part: Part) -> Value {
        match list.as_array().filter(|items| items.iter().all(Json::is_object)) {
            Some(items) => items.iter().map(|item| self.traced(to_jinja(item), part)).collect(),
            None => to_jinja(list),
        }
    }

    fn traced(&self, fields: Value, part: Part) -> Value {
        Value::from_object(Traced { fields, part, tracer: self.clone() })
    }

    pub fn finish(&self, has_marks: bool) -> Rendering {
        let Trace { text, starts, marks, has_read_tools, has_printed_parts, .. } =
            std::mem::take(&mut *self.trace());
        let ends = starts.iter().map(|start| start.at).chain([text.len()]);
        let starts = [Start { part: Part::Frame, at: 0 }].into_iter().chain(starts.iter().copied());
        let mut stretches: Vec<Stretch> = Vec::new();
        for (Start { part, at }, end) in starts.zip(ends).filter(|(start, end)| start.at < *end) {
            match stretches.last_mut().filter(|last| last.part == part) {
                Some(last) => last.bytes.end = end,
                None => stretches.push(Stretch { part, bytes: at..end }),
            }
        }
        let text = String::from_utf8(text).expect("a template writes whole strings");
        let mut end = 0;
        let place = |Mark { text: marked, at }| {
            let is_there = at >= end && text[at..].starts_with(&marked);
            end = at + marked.len();
            is_there.then_some(at..end)
        };
        let marks = marks.into_iter().map(place).collect::<Option<_>>().filter(|_| has_marks);
        Rendering { text, stretches, marks, has_read_tools, has_printed_parts }
    }
}

/// The filter of `{% generation %}` blocks.
pub(super) fn mark(text: String, tracer: &Tracer) -> String {
    let mut trace = tracer.trace();
    let at = trace.text.len();
    trace.marks.push(Mark { text: text.clone(), at });
    text
}

impl Trace {
    fn turn_to(&mut self, part: Part) {
        self.starts.push(Start { part, at: self.text.len() });
    }

    fn open(&mut self) {
        let outer = self.starts.last().map_or(Part::Frame, |start| start.part);
        self.loops.push(Loop { outer, next_message: 0, undecided: None });
    }

    /// Starts an iteration of the innermost loop, whose variables have these `values`.
    fn enter(&mut self, values: &[Value], role: Option<Value>) {
        let Some(current) = self.loops.last_mut() else { return };
        let traced = values.iter().find_map(Value::downcast_object_ref::<Traced>);
        let by_role = || {
            let role = role.filter(|_| current.outer == Part::Frame)?;
            next_with_role(&self.roles, current.next_message, &role).map(Part::Message)
        };
        let part = traced.map(|traced| traced.part).or_else(by_role);
        if let Some(Part::Message(index)) = part {
            current.next_message = index + 1;
        }
        current.undecided = values.iter().all(Value::is_integer).then_some(self.starts.len());
        let part = part.filter(|&part| part > current.outer).unwrap_or(current.outer);
        self.turn_to(part);
    }

    fn close(&mut self) {
        if let Some(Loop { outer, .. }) = self.loops.pop() {
            self.turn_to(outer);
        }
    }

    fn note_read(&mut self, part: Part) {
        self.has_read_tools |= part == Part::Frame;
        if let Some(current) = self.loops.last_mut()
            && let Some(place) = current.undecided.take()
            && part > current.outer
        {
            self.starts[place..].iter_mut().for_each(|start| start.part = part);
        }
    }
}

/// The message, from the one at `first` on, for which a template has made an object of its own with this `role`. Such
/// a template may merge messages and add others, but passes over no answer unless it has merged that into the last.
fn next_with_role(roles: &[Value], first: usize, role: &Value) -> Option<usize> {
    let is_answer = |index: usize| roles[index].as_str() == Some("assistant");
    let opens_answer = |index: usize| is_answer(index) && (index == 0 || !is_answer(index - 1));
    let next = (first..roles.len()).find(|&index| roles[index] == *role || opens_answer(index))?;
    (roles[next] == *role).then_some(next)
}

impl io::Write for Tracer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.trace().text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The calls that [`instrument`](super::tags::instrument) adds.
impl Object for Tracer {
    fn call_method(
        self: &Arc<Self>,
        _: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "open" => self.trace().open(),
            "enter" => {
                let is_own = |value: &&Value| {
                    value.kind() == ValueKind::Map
                        && value.downcast_object_ref::<Traced>().is_none()
                };
                let role = args.iter().find(is_own).and_then(|own| own.get_attr("role").ok());
                self.trace().enter(args, role.filter(|role| !role.is_undefined()));
            }
            "close" => self.trace().close(),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(false.into())
    }
}

impl Object for Traced {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.tracer.trace().note_read(self.part);
        self.fields.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        keys_of(&self.fields)
    }
}

impl Object for ContentPart {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.fields.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        keys_of(&self.fields)
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        self.tracer.trace().has_printed_parts = true;
        write!(f, "{}", self.fields)
    }
}

fn keys_of(fields: &Value) -> Enumerator {
    Enumerator::Values(fields.try_iter().into_iter().flatten().collect())
}
