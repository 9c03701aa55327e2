//! Logs on stderr, and OTLP traces when the standard variables name a collector.

use std::io::IsTerminal;

use anyhow::Context;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::{
    EnvFilter, Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use crate::flags::{LogFormat, ProcessFlags};

/// Flushes the remaining spans when dropped.
pub(crate) struct Telemetry {
    traces: Option<SdkTracerProvider>,
}

pub(crate) fn init(name: &'static str, flags: &ProcessFlags) -> anyhow::Result<Telemetry> {
    // kube's client logs whole replies that it cannot read, and each failure that it also returns.
    let filter = EnvFilter::try_new(format!(
        "kube_client=off,kube_runtime=error,{}",
        flags.log_level
    ));
    let logs = fmt::layer().with_writer(std::io::stderr);
    let logs = match flags.log_format {
        LogFormat::Text => logs
            .with_ansi(std::io::stderr().is_terminal())
            .with_target(false)
            .boxed(),
        LogFormat::Json => logs
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed(),
    };
    let provider = if wants_traces() {
        Some(tracer_provider(name)?)
    } else {
        None
    };
    let traces = provider.as_ref().map(|provider| {
        let ours = [
            "kuik",
            "cache_client",
            "controller_kit",
            "image_usage",
            "oci_",
        ]
        .map(|target| (target, Level::INFO));
        tracing_opentelemetry::layer()
            .with_tracer(provider.tracer(name))
            .with_filter(Targets::new().with_targets(ours))
    });
    tracing_subscriber::registry()
        .with(logs.with_filter(filter.context("invalid --log-level")?))
        .with(traces)
        .init();
    Ok(Telemetry { traces: provider })
}

fn wants_traces() -> bool {
    let var = |name| std::env::var(name).unwrap_or_default().to_lowercase();
    let has_endpoint = !var("OTEL_EXPORTER_OTLP_ENDPOINT").is_empty()
        || !var("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_empty();
    has_endpoint && var("OTEL_SDK_DISABLED") != "true" && var("OTEL_TRACES_EXPORTER") != "none"
}

fn tracer_provider(name: &'static str) -> anyhow::Result<SdkTracerProvider> {
    let exporter = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .build()
        .context("cannot export traces")?;
    let mut resource = Resource::builder();
    if std::env::var_os("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(name);
    }
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource.build())
        .build())
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.traces.as_ref().map(SdkTracerProvider::shutdown) {
            tracing::warn!(%error, "the last traces were not exported");
        }
    }
}
