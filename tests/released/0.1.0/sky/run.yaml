version: 0.1.0
inputs:
- ../sweep/20201111_170000_CS002_LBA_OUTER_mode3_int1_sb318_xst.dat
stages:
- image:
    station: null
    antenna_set: null
    dipoles: null
    positions: null
    site: null
    subband: null
    mode: null
    start: null
    integration: null
    caltable: ../cal/CalTable-002-LBA_OUTER-10_90.dat
    data_column: null
    conjugate: false
    dataset: []
    mask: null
    factors: null
    order: bright
    average: null
    size: 32
    field: null
    weighting: natural
    span: 1200.0
    calibrate: null
    snapshots: false
    light_curve: []
    watch: false
    idle: null
record:
  files:
  - before.fits
  - factors.h5
  - fits.ecsv
  - residual.fits
  - sources.ecsv
  - sources.fits
  - summary.png
  notes: []
  failures: []
  identity: 545af9b2b0f6cc2ef641af7a865f8544865be424450e5b0a7a09bff3de27cc54
  images:
  - folder: .
    array: CS002 LBA_OUTER
    start: '2020-11-11T17:00:00.000'
    end: '2020-11-11T17:00:01.000'
    size: 32
