//! Today's files keep every field and type of the stored ones.

use serde_json::{Map, Value, json};

use crate::here;
use crate::results::Report;
use crate::samples::{SAMPLES, Workplace};
use crate::shape::keeps;
use crate::support::process::TANDEM;

pub fn stored(name: &str) -> String {
    std::fs::read_to_string(here(&format!("stored/{name}"))).unwrap()
}

/// Panics unless `new` keeps all of `old`. The ending of `name` gives their format.
#[track_caller]
pub fn assert_keeps(name: &str, old: &str, new: &str) {
    let [old_value, new_value] = [old, new].map(|text| parse(name, text));
    if let Err(why) = keeps(&old_value, &new_value) {
        panic!("{name}: {why}, in:\n{new}");
    }
}

fn parse(name: &str, text: &str) -> Value {
    match name.rsplit('.').next() {
        Some("xml") => element(roxmltree::Document::parse(text).unwrap().root_element()),
        // As an object, so that each line is compared with the line of the same number.
        Some("jsonl") => {
            let line =
                |(number, line): (u32, &str)| (format!("line {number}"), line.parse().unwrap());
            Value::Object((1..).zip(text.lines()).map(line).collect())
        }
        _ => text.parse().unwrap(),
    }
}

/// An XML element as JSON: its name, its children, and its attributes, of which some are numbers.
fn element(node: roxmltree::Node) -> Value {
    let mut object = Map::new();
    for attribute in node.attributes() {
        let value =
            attribute.value().parse().map_or_else(|_| attribute.value().into(), Value::Number);
        object.insert(attribute.name().into(), value);
    }
    object.insert("element".into(), node.tag_name().name().into());
    object.insert(
        "children".into(),
        node.children().filter(|it| it.is_element()).map(element).collect(),
    );
    Value::Object(object)
}

#[test]
fn todays_files_keep_every_field_and_type() {
    for (name, make) in SAMPLES {
        assert_keeps(name, &stored(name), &make(&Workplace::new(TANDEM)));
    }
}

#[test]
fn the_benchmarks_open_the_stored_results_and_write_the_same_fields() {
    let report = Report::load(here("stored/results.json").as_ref()).unwrap();
    let names = Vec::from_iter(report.sections.iter().map(|section| &section.name));
    assert_eq!(names, ["floor", "start"]);
    let ratio = report.sections[0].row("both p50 / both floor p50").unwrap();
    assert_eq!((ratio.rounds.len(), ratio.target), (3, Some(1.05)));
    assert_keeps("results.json", &stored("results.json"), &json!(report).to_string());
}
