//! Writes one controller's part of a status, and leaves those of the others as they are.

use controller_kit::{Process, if_found, write};
use jiff::Timestamp;
use kube::Api;
use kuik_core::{api::withdrawal::ImageWithdrawalStatus, conditions::Conditions};

use crate::{Withdrawal, Withdrawals};

impl Withdrawals {
    /// Writes what `edit` changes. It fails with a conflict if another controller has written since
    /// the watch showed `withdrawal`, and the caller then tries again.
    pub async fn update_status(
        &self,
        process: &Process,
        withdrawal: &Withdrawal,
        edit: impl FnOnce(&mut ImageWithdrawalStatus),
    ) -> kube::Result<()> {
        let object = &withdrawal.object;
        let mut status = object.status.clone().unwrap_or_default();
        edit(&mut status);
        let api = Api::all(process.client.clone());
        let written = write::status(process, &api, object, object.status.as_ref(), &status).await;
        if let Some(written) = if_found(written)?.flatten()
            && let Some(updated) = Withdrawal::of(written.clone())
        {
            self.declared.wrote(written, |_| updated);
        }
        Ok(())
    }
}

/// Replaces one condition. None has a generation, since no edit of the spec changes what is
/// withdrawn.
pub fn set_condition(
    status: &mut ImageWithdrawalStatus,
    kind: &str,
    holds: bool,
    reason: &str,
    message: &str,
) {
    let conditions = Conditions::after(&status.conditions, None, Timestamp::now());
    let new = conditions.with(kind, holds, reason, message).build();
    status
        .conditions
        .retain(|condition| condition.type_ != kind);
    status.conditions.extend(new);
    status.conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
}
