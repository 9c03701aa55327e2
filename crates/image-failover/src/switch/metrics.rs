//! Counts switches, wherever they are made.

use controller_kit::metrics::{Counter, Labelled, Metrics};

#[derive(Clone)]
pub struct SwitchCounter {
    switches: Labelled<Counter, 1>,
}

impl SwitchCounter {
    pub fn new(metrics: &Metrics) -> Self {
        let switches = metrics.add(
            "kuik_image_failover_switches",
            "Images that were changed, by what they were changed in",
        );
        Self { switches }
    }

    pub fn count_pod(&self) {
        self.switches.get_or_create(&[("in", "pod".into())]).inc();
    }

    pub fn count_template(&self) {
        self.switches
            .get_or_create(&[("in", "template".into())])
            .inc();
    }
}
