//! Finds the withdrawals whose content something still has.

use kube::ResourceExt;
use kuik_core::api::withdrawal::IN_USE;
use withdrawals::Withdrawals;

use super::report::Problem;

pub fn problems(withdrawals: &Withdrawals) -> Vec<Problem> {
    let mut problems = Vec::new();
    for withdrawal in withdrawals.declared.values() {
        let object = &withdrawal.object;
        for condition in object.status.iter().flat_map(|status| &status.conditions) {
            // Each of the others is true once a controller has done its part.
            if (condition.status == "True") == (condition.type_ == IN_USE) {
                problems.push(Problem {
                    object: format!("ImageWithdrawal {}", object.name_any()),
                    reason: condition.reason.clone(),
                    message: condition.message.clone(),
                });
            }
        }
    }
    problems
}
