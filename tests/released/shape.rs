//! Decides whether a program that reads one JSON value can read another.

use serde_json::Value;

/// Readers choose by the values of these fields, so those must stay too. Other values vary from
/// run to run, or are words for people.
const FIXED: &str = "version tandem_trace_version outcome exit_status ok state mode side \
    ph cat s event channel path device iterations element classname type better";

/// Says what `new` lacks of `old`: a field, a type or a fixed value. It may have more.
///
/// A null in `old` was an optional field, which may now hold anything. Each item of an array needs
/// some item that keeps it, wherever that stands.
pub fn keeps(old: &Value, new: &Value) -> Result<(), String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().try_for_each(|(name, value)| {
            let Some(found) = new.get(name) else {
                return Err(format!(".{name} is missing"));
            };
            // The name of a trace event, or of a JUnit suite or case, is fixed as well.
            let is_label =
                name == "name" && (old.contains_key("ph") || old.contains_key("element"));
            if (is_label || FIXED.split(' ').any(|it| it == name)) && found != value {
                return Err(format!(".{name} was {value} and is {found}"));
            }
            keeps(value, found).map_err(|why| format!(".{name}{why}"))
        }),
        (Value::Array(old), Value::Array(new)) => {
            for (index, item) in old.iter().enumerate() {
                if !new.iter().any(|found| keeps(item, found).is_ok()) {
                    let why = new.get(index).and_then(|found| keeps(item, found).err());
                    return Err(format!("[{index}]{}", why.unwrap_or(" is missing".into())));
                }
            }
            Ok(())
        }
        // A reader of whole numbers refuses a fraction.
        (Value::Number(old), Value::Number(new)) if old.is_f64() || !new.is_f64() => Ok(()),
        (Value::Null, _)
        | (Value::Bool(_), Value::Bool(_))
        | (Value::String(_), Value::String(_)) => Ok(()),
        _ => Err(format!(" was {old} and is {new}")),
    }
}

#[test]
fn an_addition_passes_and_each_kind_of_loss_is_named() {
    let check = |new: &str| {
        let old = r#"{"version": 1, "list": [{"count": 1}], "optional": null}"#;
        keeps(&old.parse().unwrap(), &new.parse().unwrap())
    };
    let grown = r#"{"version": 1, "list": [7, {"count": 2, "more": 3}], "optional": {}, "new": 0}"#;
    assert_eq!(check(grown), Ok(()));
    for (new, why) in [
        (r#"{"version": 2, "list": [{"count": 1}], "optional": null}"#, ".version was 1 and is 2"),
        (r#"{"version": 1, "list": [{"count": 1}]}"#, ".optional is missing"),
        (r#"{"version": 1, "list": [], "optional": null}"#, ".list[0] is missing"),
        (
            r#"{"version": 1, "list": [{"count": "1"}], "optional": 0}"#,
            r#".list[0].count was 1 and is "1""#,
        ),
        (
            r#"{"version": 1, "list": [{"count": 1.5}], "optional": 0}"#,
            ".list[0].count was 1 and is 1.5",
        ),
        (
            r#"{"version": 1, "list": null, "optional": 0}"#,
            r#".list was [{"count":1}] and is null"#,
        ),
    ] {
        assert_eq!(check(new), Err(why.into()));
    }
}
