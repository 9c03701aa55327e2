//! `spec.healthCheckExprs`: when custom resources are healthy, in CEL, by the rules of Flux.
//!
//! An expression sees the object's top-level fields as variables. It comes from a tenant and runs in
//! the controller, so its length, its time and the size of what it builds are limited.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use cel::{
    Context, Deadline, Env, ExecutionError, Program, RuntimeOptions,
    common::ast::{EntryExpr, Expr, IdedExpr},
};
use kuik_core::{api::rollout::HealthCheck, text::shorten};
use serde_json::Value;

const MAX_CHECKS: usize = 64;
const MAX_EXPRESSION_LEN: usize = 2048;
const MAX_DEPTH: u16 = 32;
/// Before it reports that an expression is too deep, the parser can recurse once for each of its bytes.
const PARSER_STACK_BYTES: usize = 64 << 20;
const MAX_ITERATIONS: u64 = 10_000;
const MAX_TIME: Duration = Duration::from_millis(500);
/// Each `+`, and each variable in a list or a map, can double the size of a value.
const MAX_DOUBLINGS: usize = 4;

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

#[derive(Default)]
pub struct Expressions {
    checks: Vec<Check>,
}

struct Check {
    group: String,
    kind: Option<String>,
    in_progress: Option<Program>,
    failed: Option<Program>,
    current: Program,
}

impl Expressions {
    /// An error names the field.
    pub fn compile(written: &[HealthCheck]) -> Result<Self, String> {
        if written.len() > MAX_CHECKS {
            return Err(format!(
                "spec.healthCheckExprs passes the limit of {MAX_CHECKS}"
            ));
        }
        if written.is_empty() {
            return Ok(Self::default());
        }
        thread::scope(|scope| {
            let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
            let parsing = parser.spawn_scoped(scope, || Self::compile_each(written));
            let outcome = parsing.ok().and_then(|parsing| parsing.join().ok());
            outcome.unwrap_or_else(|| Err("spec.healthCheckExprs cannot be parsed".into()))
        })
    }

    fn compile_each(written: &[HealthCheck]) -> Result<Self, String> {
        let mut checks: Vec<Check> = Vec::new();
        for (index, written) in written.iter().enumerate() {
            let place = format!("spec.healthCheckExprs[{index}]");
            let check = Check::compile(written).map_err(|why| format!("{place}.{why}"))?;
            let is_same = |other: &Check| other.group == check.group && other.kind == check.kind;
            if checks.iter().any(is_same) {
                return Err(format!("{place}: an earlier entry is for the same kind"));
            }
            checks.push(check);
        }
        Ok(Self { checks })
    }

    /// Whether the object is healthy and why not, or `None` if there is no check for its kind.
    pub fn judge(&self, group: &str, kind: &str, object: &Value) -> Option<Result<(), String>> {
        let find = |kind: Option<&str>| {
            let mut checks = self.checks.iter();
            checks.find(|check| check.group == group && check.kind.as_deref() == kind)
        };
        Some(find(Some(kind)).or_else(|| find(None))?.judge(object))
    }
}

impl Check {
    fn compile(written: &HealthCheck) -> Result<Self, String> {
        let required = |field: &str, text| compile(text).map_err(|why| format!("{field}: {why}"));
        let optional = |field, text| match text {
            None | Some("") => Ok(None),
            Some(text) => required(field, text).map(Some),
        };
        let (group, _) = written.api_version.split_once('/').unwrap_or_default();
        Ok(Self {
            group: group.into(),
            kind: written.kind.clone().filter(|kind| !kind.is_empty()),
            in_progress: optional("inProgress", written.in_progress.as_deref())?,
            failed: optional("failed", written.failed.as_deref())?,
            current: required("current", &written.current)?,
        })
    }

    fn judge(&self, object: &Value) -> Result<(), String> {
        let deadline = Deadline::after(MAX_TIME);
        let mut context = Context::with_env(STANDARD.clone());
        context.set_interrupt(&deadline);
        for (name, field) in object.as_object().into_iter().flatten() {
            context.add_variable_from_value(name, to_cel(field));
        }
        let holds = |field: &str, program: &Program| match program.execute(&context) {
            Ok(cel::Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err(format!("its expression {field} gives no boolean")),
            Err(error) => Err(format!("its expression {field} {}", describe(&error))),
        };

        for (field, program) in [("inProgress", &self.in_progress), ("failed", &self.failed)] {
            if let Some(program) = program
                && holds(field, program)?
            {
                return Err(format!("its expression {field} is true"));
            }
        }
        if !holds("current", &self.current)? {
            return Err("its expression current is false".into());
        }
        Ok(())
    }
}

fn compile(text: &str) -> Result<Program, String> {
    if text.len() > MAX_EXPRESSION_LEN {
        return Err(format!("it is longer than {MAX_EXPRESSION_LEN} bytes"));
    }
    let invalid = |errors: cel::ParseErrors| match errors.errors.first() {
        Some(error) => {
            let (line, column) = error.pos;
            format!("at {line}:{column}: {}", shorten(&error.msg, 200))
        }
        None => "it is not CEL".into(),
    };
    // This parser expands no macro, so the tree holds only what was written.
    let parser = Env::default().with_optional_support(true).parser();
    let written = parser.max_recursion_depth(MAX_DEPTH).parse(text);
    if doublings(&written.map_err(invalid)?) > MAX_DOUBLINGS {
        return Err(format!(
            "it may not use map(), nor more than {MAX_DOUBLINGS} of + and of variables in lists"
        ));
    }
    STANDARD.compile(text).map_err(invalid)
}

/// How often an expression may double the size of the object's largest field.
fn doublings(expression: &IdedExpr) -> usize {
    let as_member = |member: &IdedExpr| match member.expr {
        Expr::Literal(_) => 0,
        _ => 1 + doublings(member),
    };
    match &expression.expr {
        Expr::Call(call) => {
            let own = match call.func_name.as_str() {
                "_+_" => 1,
                "map" => MAX_DOUBLINGS + 1,
                _ => 0,
            };
            let operands = call.args.iter().chain(call.target.as_deref());
            own + operands.map(doublings).sum::<usize>()
        }
        Expr::Select(select) => doublings(&select.operand),
        Expr::List(list) => list.elements.iter().map(as_member).sum(),
        Expr::Map(map) => {
            let count = |entry: &EntryExpr| match entry {
                EntryExpr::MapEntry(entry) => as_member(&entry.key) + as_member(&entry.value),
                EntryExpr::StructField(field) => as_member(&field.value),
            };
            map.entries.iter().map(|entry| count(&entry.expr)).sum()
        }
        Expr::Struct(_) => MAX_DOUBLINGS + 1,
        _ => 0,
    }
}

/// Kubernetes has no unsigned numbers, and CEL would refuse to add one to a signed one.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(value) => (*value).into(),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => integer.into(),
            None => number.as_f64().unwrap_or(f64::NAN).into(),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(key, field)| (key.clone(), to_cel(field)));
            fields.collect::<HashMap<_, _>>().into()
        }
    }
}

/// Other errors quote the values that they are about, which may come from a Secret.
fn describe(error: &ExecutionError) -> String {
    match error {
        ExecutionError::NoSuchKey(name) | ExecutionError::UndeclaredReference(name) => {
            format!("refers to {}, which is not there", shorten(name, 60))
        }
        ExecutionError::Interrupted | ExecutionError::IterationBudgetExceeded { .. } => {
            format!("passes the limit of {MAX_ITERATIONS} iterations or {MAX_TIME:?}")
        }
        _ => "does not fit the types of the object's fields".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(current: &str) -> HealthCheck {
        HealthCheck {
            api_version: "example.com/v1".into(),
            current: current.into(),
            ..HealthCheck::default()
        }
    }

    fn judge(check: HealthCheck) -> Result<(), String> {
        let object = json!({
            "metadata": {"generation": 2},
            "spec": {"replicas": 3, "many": vec![0; 200], "password": "hunter2"},
            "status": {
                "phase": "Running",
                "ready": 2,
                "conditions": [{"type": "Synced", "status": "True", "observedGeneration": 2}],
            },
        });
        let expressions = Expressions::compile(&[check])?;
        assert_eq!(expressions.judge("other.com", "Widget", &object), None);
        expressions.judge("example.com", "Widget", &object).unwrap()
    }

    #[test]
    fn expressions_as_flux_takes_them_are_understood() {
        for current in [
            "status.conditions.filter(e, e.type == 'Synced').all(e, e.observedGeneration == metadata.generation && e.status == 'True')",
            "status.?conditions.orValue([]).exists(e, e.type == 'Synced')",
            "has(status.phase) && !has(status.error) && status.phase in ['Running', 'Done']",
            "status.ready + 1 == spec.replicas && status.phase.matches('^Run')",
        ] {
            assert_eq!(judge(check(current)), Ok(()), "{current}");
        }
    }

    #[test]
    fn in_progress_and_failed_win_over_current() {
        let failing = HealthCheck {
            failed: Some("true".into()),
            ..check("true")
        };
        let waiting = HealthCheck {
            in_progress: Some("true".into()),
            ..failing.clone()
        };
        assert_eq!(judge(failing).unwrap_err(), "its expression failed is true");
        assert!(judge(waiting).unwrap_err().contains("inProgress"));
    }

    #[test]
    fn an_expression_that_settles_nothing_is_no_health_and_each_has_limits() {
        let nested = format!("{}true{}", "(".repeat(1000), ")".repeat(1000));
        let chained = format!("status{}", ".a".repeat(1000));
        let negated = format!("{}false", "!".repeat(2000));
        let mixed = format!(
            "{}status{}",
            "(".repeat(28),
            format!("{})", ".a".repeat(28)).repeat(28)
        );
        let deepest = format!("{}1{}", "int(".repeat(30), ")".repeat(30));
        let doubling = "[spec.password + spec.password].all(a, [a + a].all(b, [b + b] != []))";
        for (current, cause) in [
            ("status.absent == 1", "refers to absent"),
            ("status.phase", "no boolean"),
            ("int(spec.password) > 1", "does not fit"),
            ("spec.many.all(a, spec.many.all(b, true))", "limit"),
            ("status.phase ==", "[0].current: at 1:"),
            ("", "[0].current"),
            ("spec.many.map(a, spec) == []", "map()"),
            (doubling, "more than 4"),
            (&nested, "[0].current"),
            (&chained, "current"),
            (&negated, "current"),
            (&mixed, "current"),
            (&deepest, "no boolean"),
        ] {
            let error = judge(check(current)).unwrap_err();
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
