package account

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// No metric has a per-layer label, because the number of layers is unbounded.
var (
	enabledMetric  = prometheus.NewDesc("lazylayer_enabled", "1 if layers can be lazy.", nil, nil)
	layersMetric   = prometheus.NewDesc("lazylayer_layers_total", "Layers that came to be served in each way.", []string{"way"}, nil)
	bytesMetric    = prometheus.NewDesc("lazylayer_fetched_bytes_total", "Bytes of layers fetched.", nil, nil)
	requestsMetric = prometheus.NewDesc("lazylayer_requests_total", "Ranges of layers asked for.", nil, nil)
	waitMetric     = prometheus.NewDesc("lazylayer_wait_seconds_total", "Time that builds and their reads waited for layers.", nil, nil)
	failuresMetric = prometheus.NewDesc("lazylayer_read_failures_total", "Reads from lazy layers that failed.", nil, nil)
)

// Metrics is a prometheus.Collector.
type Metrics struct{ Table *layer.Table }

// Describe implements prometheus.Collector.
func (Metrics) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{enabledMetric, layersMetric, bytesMetric, requestsMetric, waitMetric, failuresMetric} {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (m Metrics) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	report, enabled := m.Table.Report(ctx), 0.0
	if report.Lazy {
		enabled = 1
	}
	metrics <- prometheus.MustNewConstMetric(enabledMetric, prometheus.GaugeValue, enabled)
	for desc, value := range map[*prometheus.Desc]float64{
		bytesMetric: float64(report.Total.Bytes), requestsMetric: float64(report.Total.Requests),
		waitMetric: report.Total.WaitedSeconds, failuresMetric: float64(report.ReadFailures),
	} {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value)
	}
	for _, state := range []layer.State{layer.Lazy, layer.Streamed, layer.Downloaded, layer.Native, layer.Extracted} {
		metrics <- prometheus.MustNewConstMetric(layersMetric, prometheus.CounterValue, float64(report.Entered[state]), string(state))
	}
}
