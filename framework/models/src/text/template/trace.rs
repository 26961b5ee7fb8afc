//! Which message a template was at when it wrote each part of its text.
//!
//! Templates loop over the messages. Each loop reports its iterations to a [`Tracer`], which notes how much has
//! been written by then. So one rendering of the chat, as the user wrote it, tells where every message is.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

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
    /// What `{% generation %}` blocks have written, if the template has any and has not changed their text since.
    pub marks: Option<Vec<Range<usize>>>,
    pub has_read_tools: bool,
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
}

/// What a `{% generation %}` block has made.
#[derive(Debug)]
struct Mark {
    text: String,
    /// It is written here, or later if the block is within a macro.
    earliest: usize,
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

impl Tracer {
    fn trace(&self) -> MutexGuard<'_, Trace> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The template's `messages`.
    pub fn messages(&self, messages: &[Json]) -> Value {
        self.trace().roles = messages.iter().map(|message| to_jinja(&message["role"])).collect();
        let field = |(key, value): (&String, &Json)| match key.as_str() {
            "tool_responses" => (key.clone(), self.list(value, Part::ToolResponse)),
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
        let Trace { text, starts, marks, has_read_tools, .. } = std::mem::take(&mut *self.trace());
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
        let place = |mark: Mark| {
            let start = mark.earliest + text[mark.earliest..].find(&mark.text)?;
            Some(start..start + mark.text.len())
        };
        let marks = marks.into_iter().map(place).collect::<Option<_>>().filter(|_| has_marks);
        Rendering { text, stretches, marks, has_read_tools }
    }
}

/// The filter of `{% generation %}` blocks.
pub(super) fn mark(text: String, tracer: &Tracer) -> String {
    let mut trace = tracer.trace();
    let earliest = trace.text.len();
    trace.marks.push(Mark { text: text.clone(), earliest });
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
        // Some templates first merge the messages into objects of their own, which keep the order of the roles.
        let by_role = || {
            let role = role.filter(|_| current.outer == Part::Frame)?;
            let later =
                self.roles[current.next_message..].iter().position(|known| *known == role)?;
            Some(Part::Message(current.next_message + later))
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
        Enumerator::Values(self.fields.try_iter().into_iter().flatten().collect())
    }
}
