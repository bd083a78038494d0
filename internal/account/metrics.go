package account

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// No metric has a per-layer label, because the number of layers is unbounded.
var (
	enabledMetric  = metric("lazylayer_enabled", "1 if layers can be lazy.")
	layersMetric   = metric("lazylayer_layers_total", "Layers that came to be served in each way.", "way")
	bytesMetric    = metric("lazylayer_fetched_bytes_total", "Bytes of layers fetched.")
	requestsMetric = metric("lazylayer_requests_total", "Ranges of layers asked for.")
	waitMetric     = metric("lazylayer_wait_seconds_total", "Time that builds and their reads waited for layers.")
	failuresMetric = metric("lazylayer_read_failures_total", "Reads from lazy layers that failed.")
)

func metric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

// Metrics is a prometheus.Collector.
type Metrics struct{ Table *layer.Table }

// Describe implements prometheus.Collector.
func (m Metrics) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(m, descs) }

// Collect implements prometheus.Collector.
func (m Metrics) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	report, enabled := m.Table.Report(ctx), 0.0
	if report.Lazy {
		enabled = 1
	}
	metrics <- prometheus.MustNewConstMetric(enabledMetric, prometheus.GaugeValue, enabled)
	count := func(desc *prometheus.Desc, value float64, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, labels...)
	}
	count(bytesMetric, float64(report.Total.Bytes))
	count(requestsMetric, float64(report.Total.Requests))
	count(waitMetric, report.Total.WaitedSeconds)
	count(failuresMetric, float64(report.ReadFailures))
	for _, state := range []layer.State{layer.Lazy, layer.Streamed, layer.Downloaded, layer.Native, layer.Extracted} {
		count(layersMetric, float64(report.Entered[state]), string(state))
	}
}
