# Written by `python -m benchmarks.reproduce.fit_presets`. Don't edit it.
array:
  efficiency: 0.704
silicon: 'The ethos-u55 preset is fitted to silicon: its mean error is 14% on 3 MLPerf
  Tiny models.'
