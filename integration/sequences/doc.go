// Package sequences compares a long-lived lazylayerd with stock BuildKit over many builds.
//
// TestSequences makes a Dockerfile and a series of actions from each seed, plays them on both
// daemons, and compares what every build did. TestGrowth compares what the two hold on to.
// TestSequencesOfATeam plays several jobs on fresh builders that share one cache name.
//
//	go test ./integration/sequences -run TestSequences -sequences 500
//	go test ./integration/sequences -run TestSequences -sequences 1 -first-seed 17 -v
//	go test ./integration/sequences -run TestSequences -stock-twice
//	go test ./integration/sequences -run TestSequencesOfATeam -sequences 400
//	go test ./integration/sequences -run TestGrowth -growth-builds 200 -timeout 30m -v
//
// After a change to what is generated or compared, -stock-twice must still find no difference.
package sequences
