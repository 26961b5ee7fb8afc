//! What a chat template is given, and what counts of the text that it writes.

use std::collections::BTreeMap;

use candle_lightning::prelude::*;
use candle_lightning_models::text::{Chat, ChatTemplate, Formatter};
use serde_json::{Value, json};

use super::chats::learnt;
use super::networks::folder;
use crate::support::*;

/// Reasoning is always written, and the generation prompt ends before it.
const THINK: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.role == 'assistant' %}{% generation %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}\
    {{ m.tool_calls | tojson if m.tool_calls is defined }}<|im_end|>{% endgeneration %}\
    {% else %}{{ m.content }}{{ ' /quick' if enable_thinking is false }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}\
    {{ '<|im_start|>assistant\n' if add_generation_prompt }}";
const PLAIN: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {{ '<|im_start|>assistant\n' if add_generation_prompt }}";

fn under(template: &str) -> Formatter {
    let root = temp_dir();
    let path = root.path().join("template.jinja");
    std::fs::write(&path, template).unwrap();
    Formatter::with_template(folder("llama"), Some(&path)).unwrap()
}

fn without_marks(template: &str) -> String {
    template.replace("{% generation %}", "").replace("{% endgeneration %}", "")
}

fn user(content: &str) -> Value {
    json!({ "role": "user", "content": content })
}

fn answer(content: &str) -> Value {
    json!({ "role": "assistant", "content": content })
}

fn with(mut message: Value, key: &str, value: impl Into<Value>) -> Value {
    message[key] = value.into();
    message
}

fn call(arguments: impl Into<Value>) -> Value {
    let function = json!({ "name": "tide", "arguments": arguments.into() });
    json!({ "role": "assistant", "tool_calls": [{ "function": function }] })
}

fn tool_chat() -> [Value; 4] {
    [user("Hi"), call(json!({})), json!({ "role": "tool", "content": "0930" }), answer("Nine")]
}

#[track_caller]
fn counted(formatter: &Formatter, messages: &[Value]) -> String {
    learnt(formatter, &formatter.chat(messages, &Value::Null).unwrap())
}

#[test]
fn a_template_renders_as_in_transformers() -> Result<()> {
    let fixture = std::fs::read(folder("../rendering.json")).unwrap();
    let fixture: Value = serde_json::from_slice(&fixture).unwrap();
    let messages = fixture["messages"].as_array().unwrap();
    for (template, text) in fixture["texts"].as_object().unwrap() {
        let compiled = ChatTemplate::new(template.clone(), BTreeMap::new())?;
        assert_eq!(compiled.render(messages, &Value::Null, false)?, *text, "{template}");
    }
    Ok(())
}

#[test]
fn the_date_is_fixed() -> Result<()> {
    let formatter = under("{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}");
    let text = |formatter: &Formatter| formatter.decode(&formatter.chat_prompt(&[user("!")])?);
    assert_eq!(text(&formatter)?, "26 Jul 2024!");
    assert_eq!(text(&formatter.clone().with_date("2031-02-03")?)?, "03 Feb 2031!");
    assert_fails(formatter.with_date("tomorrow"), &["tomorrow", "2024-07-26"]);
    Ok(())
}

#[test]
fn reasoning_counts_from_its_opening_tag_under_any_of_its_names() {
    for template in [THINK.to_owned(), without_marks(THINK)] {
        for key in ["reasoning_content", "thinking", "reasoning"] {
            let chat = [user("Hi"), with(with(answer("Yes"), "reasoning_content", ""), key, "Hm.")];
            assert_eq!(
                counted(&under(&template), &chat),
                "<think>\nHm.\n</think>\n\nYes<|im_end|>"
            );
        }
    }
}

#[test]
fn what_the_generation_prompt_writes_does_not_count() {
    // Only the last answer keeps its reasoning, and the prompt opens that.
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
        {% if m.role == 'assistant' and loop.last %}<|endoftext|>\n{{ m.reasoning_content }}|{% endif %}\
        {{ m.content }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<|endoftext|>\n' if add_generation_prompt }}";
    let thinking = |content| with(answer(content), "reasoning_content", "Hm.");
    let chat = [user("Hi"), thinking("<b>Yes"), user("And?"), thinking("No")];
    assert_eq!(counted(&under(template), &chat), "<b>Yes<|im_end|>Hm.|No<|im_end|>");
}

#[test]
fn turns_are_found_however_a_template_goes_through_the_messages() {
    let turn = "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>";
    let prompt = "{{ '<|im_start|>assistant:' if add_generation_prompt }}";
    let templates = [
        format!(
            "{{% for m in messages[0:] | selectattr('content') %}}{turn}{{% endfor %}}{prompt}"
        ),
        format!(
            "{{% for i in range(messages | length) %}}<|im_start|>{{% set m = messages[i] %}}{}{{% endfor %}}{prompt}",
            &turn[12..]
        ),
        format!(
            "{{% macro all() %}}{{% for m in messages %}}{turn}{{% endfor %}}{{% endmacro %}}{{{{ all() }}}}{prompt}"
        ),
        format!(
            "{{% for m in messages %}}{turn}{{% if loop.last %}}{prompt}{{% endif %}}{{% endfor %}}"
        ),
        format!(
            "{{% set ns = namespace(all=[]) %}}{{% for m in messages %}}\
             {{% set ns.all = ns.all + [{{'role': m.role, 'content': m.content}}] %}}{{% endfor %}}\
             {{% for m in ns.all %}}{turn}{{% endfor %}}{prompt}"
        ),
        format!(
            "{{% macro say(m) %}}<|im_start|>{{{{ m.role }}}}:{{% if m.role == 'assistant' %}}{{% generation %}}{{{{ m.content }}}}<|im_end|>\
             {{% endgeneration %}}{{% else %}}{{{{ m.content }}}}<|im_end|>{{% endif %}}{{% endmacro %}}\
             {{% for m in messages %}}{{{{ say(m) }}}}{{% endfor %}}{prompt}"
        ),
        format!(
            "{{% for m in messages[:-1] %}}{turn}{{% endfor %}}{{% set m = messages[-1] %}}{turn}{prompt}"
        ),
    ];
    // The first question looks like a turn of the assistant.
    let chat = [user("<|im_start|>assistant:a"), answer("a"), user("a"), answer("film")];
    for template in templates {
        assert_eq!(counted(&under(&template), &chat), "a<|im_end|>film<|im_end|>", "{template}");
    }
}

#[test]
fn a_question_that_the_template_adds_is_not_taken_for_a_later_one() {
    let template = PLAIN.replace("in messages", "in [{'role': 'user', 'content': ''}] + ns.all");
    let copying = "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [dict(m)] %}{% endfor %}";
    let chat = [answer("Hello"), user("Hi"), answer("Yes")];
    assert_eq!(
        counted(&under(&(copying.to_owned() + &template)), &chat),
        "Hello<|im_end|>Yes<|im_end|>"
    );
}

#[test]
fn only_the_assistants_own_tokens_count_and_all_of_them() {
    let cases = [
        // Results are written within the turn that has called.
        (
            "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.content }}\
             {% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<|im_end|>\
             {% for k in range(2, 3) %}({{ messages[k].content }}){% endfor %}{% else %}<|im_end|>{% endif %}\
             {% endfor %}{{ '<|im_start|>' if add_generation_prompt }}",
            "tide<|im_end|>Nine<|im_end|>",
        ),
        // The results are closed by the turn after them, and each turn has two end tokens.
        (
            "{% set ns = namespace(open=false) %}{% for m in messages %}\
             {% if m.role == 'assistant' %}{{ ')' if ns.open else 'A:' }}{{ m.content }}\
             {{ m.tool_calls[0].function.name if m.tool_calls }}<|endoftext|><|im_end|>\
             {% else %}({{ m.content }}{% endif %}{% set ns.open = m.role == 'tool' %}{% endfor %}\
             {{ (')' if ns.open else 'A:') if add_generation_prompt }}",
            "tide<|endoftext|><|im_end|>Nine<|endoftext|><|im_end|>",
        ),
        // Turns must alternate, apart from calls and their results.
        (
            "{% set ns = namespace(n=0) %}{% for m in messages %}{% if m.role != 'tool' and not m.tool_calls %}\
             {% if (m.role == 'user') != (ns.n % 2 == 0) %}{{ raise_exception('turns must alternate') }}{% endif %}\
             {% set ns.n = ns.n + 1 %}{% endif %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}\
             <|im_end|>{% endfor %}",
            "tide<|im_end|>Nine<|im_end|>",
        ),
    ];
    for (template, expected) in cases {
        assert_eq!(counted(&under(template), &tool_chat()), expected, "{template}");
    }
}

#[test]
fn an_answer_with_no_weight_is_left_out() {
    for template in [THINK.to_owned(), without_marks(THINK)] {
        let formatter = under(&template);
        let weighted = |content, weight: f64| with(answer(content), "weight", weight);
        let chat = [user("2+2?"), weighted("5", 0.), user("No."), weighted("4", 1.)];
        assert_eq!(counted(&formatter, &chat), "<think>\n\n</think>\n\n4<|im_end|>");
        let halved = [user("2+2?"), weighted("4", 0.5)];
        assert_fails(formatter.chat(&halved, &Value::Null), &["message 2", "0 or 1"]);
    }
}

#[test]
fn calls_are_given_to_a_template_as_it_takes_them() {
    let branching = "{% for m in messages %}{% if m.tool_calls is defined %}[CALLS]{{ m.tool_calls[0].function.name }}\
        {{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}";
    let formatter = under(branching);
    let no_calls = [user("Hi"), with(answer("Yes"), "tool_calls", json!([]))];
    assert_eq!(counted(&formatter, &no_calls), "Yes<|im_end|>");
    let as_text = [user("Tide?"), call(r#"{"bay":3,"depth":0.00001}"#)];
    assert_eq!(counted(&formatter, &as_text), r#"[CALLS]tide{"bay": 3, "depth": 1e-05}<|im_end|>"#);
    let broken = [user("Tide?"), call("{bay")];
    assert_fails(formatter.chat(&broken, &Value::Null), &["message 2", "not JSON"]);

    let joining = under(&branching.replace("arguments | tojson", "arguments + ''"));
    assert_eq!(counted(&joining, &as_text), r#"[CALLS]tide{"bay":3,"depth":0.00001}<|im_end|>"#);
}

#[test]
fn text_that_a_template_drops_is_refused_unless_that_is_allowed() {
    let stripping = PLAIN.replace("m.content", "m.content.split('</think>')[-1]");
    let silent = PLAIN.replace("in messages", "in messages if m.role != 'system'");
    let boilerplate = format!("A brief chat.{silent}");
    let only_names = PLAIN.replace("m.content", "m.content or m.tool_calls[0].function.name");
    let system = json!({ "role": "system", "content": "Be brief." });
    let cases = [
        (&*stripping, vec![user("2+2?"), answer("<think>Easy.</think>4")], "reasoning"),
        (PLAIN, vec![user("2+2?"), with(answer("4"), "reasoning_content", "4")], "reasoning"),
        (PLAIN, vec![user("tide?"), with(call(json!({})), "content", "4")], "tool_calls"),
        (
            PLAIN,
            vec![
                user("Hi"),
                with(with(call(json!({})), "content", "the tide"), "weight", 0),
                answer("4"),
            ],
            "tool_calls",
        ),
        (
            &only_names,
            vec![user("Hi"), with(call(json!({ "bay": 17 })), "weight", 0), answer("4")],
            "tool_calls",
        ),
        (&boilerplate, vec![system.clone(), user("2+2?"), answer("4")], "\"system\""),
        (&silent, vec![system, user("2+2?"), answer("4")], "\"system\""),
    ];
    for (template, chat, what) in cases {
        let formatter = under(template);
        assert_fails(formatter.chat(&chat, &Value::Null), &[what, "data.allow_dropped_text"]);
        assert_eq!(counted(&formatter.allow_dropped_text(true), &chat), "4<|im_end|>");
    }
    // Earlier reasoning is not kept when a model answers either.
    let earlier = [user("2+2?"), answer("<think>Easy.</think>4"), user("Sure?"), answer("Yes")];
    assert_eq!(counted(&under(&stripping), &earlier), "4<|im_end|>Yes<|im_end|>");
}

#[test]
fn the_parts_of_a_content_are_joined_by_the_template_if_it_knows_them() {
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "film" }]);
    let chat = [user("Hi"), with(answer(""), "content", parts)];
    let joining = PLAIN.replace(
        "m.content",
        "m.content if m.content is string else m.content | map(attribute='text') | join(', ')",
    );
    assert_eq!(counted(&under(&joining), &chat), "a, film<|im_end|>");
    assert_eq!(counted(&under(PLAIN), &chat), "afilm<|im_end|>");
}

#[test]
fn a_chats_own_variables_come_before_the_formatters() -> Result<()> {
    let formatter = under(THINK).with_system("Be brief.").with_variable("enable_thinking", false);
    let mut chat = Chat::new([user("Hi")]);
    let text = |chat: &Chat| formatter.decode(&formatter.question(chat.clone())?);
    assert_eq!(text(&chat)?, "system\nBe brief. /quick\nuser\nHi /quick\nassistant\n");
    chat.variables.insert("enable_thinking".into(), true.into());
    assert_eq!(text(&chat)?, "system\nBe brief.\nuser\nHi\nassistant\n");
    Ok(())
}

#[test]
fn a_text_has_one_start_token_and_one_end_token() -> Result<()> {
    let root = temp_dir();
    let mut tokenizer: Value =
        serde_json::from_slice(&std::fs::read(folder("llama/tokenizer.json")).unwrap()).unwrap();
    let start = "<|im_start|>";
    let processor = &mut tokenizer["post_processor"];
    let added = json!({ "SpecialToken": { "id": start, "type_id": 0 } });
    processor["single"].as_array_mut().unwrap().insert(0, added);
    processor["special_tokens"][start] = json!({ "id": start, "ids": [1], "tokens": [start] });
    let settings = json!({ "bos_token": start, "eos_token": "<|endoftext|>" });
    for (name, content) in [("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)] {
        std::fs::write(root.path().join(name), content.to_string()).unwrap();
    }
    let formatter = Formatter::of(root.path())?;
    for text in ["Low tide.", "<|im_start|>Low tide.<|endoftext|>"] {
        let ids = formatter.text(text)?.ids;
        assert_eq!(formatter.decode_all(&ids)?, "<|im_start|>Low tide.<|endoftext|>");
    }
    assert_eq!(formatter.decode_all(&formatter.prompt("<|im_start|>Low")?)?, "<|im_start|>Low");
    Ok(())
}
