# Public LOFAR station observations, made by others. docs/inputs.md describes this form.
#   lofarfa image data_manifest.yaml --dataset rs509 --download -o results/rs509
root: data
datasets:
  cs501:
    description: 27 subbands from 54.7 to 80.1 MHz, 10 s each. Interference in 350, 370, 395 and 410
    credit: brentjens/radio-astronomy-by-notebooks
    licence: none stated
    folder: cs501
    url: https://raw.githubusercontent.com/brentjens/radio-astronomy-by-notebooks/c09f4673178e5c743bde31db375e425e4c7fb051/ra-tutorial-3/cs501-data
    station: CS501
    antenna_set: LBA_OUTER
    caltable:
      name: CalTable_501_mode1.dat
      url: https://raw.githubusercontent.com/jjdmol/LOFAR/a0eafd0135a52252555fd00e74c5ef15f015e206/MAC/Deployment/data/StaticMetaData/CalTables/CalTable_501_mode1.dat
      sha256: 914f832efc109f6a3322d5ade1f3d48260447176c2234345ff953508f26caa09
      description: eight years older than the data
      credit: ASTRON, the LOFAR software
      licence: GPL-3.0
    files:
      - {name: 20201111_130707_mode_1_xst_sb280.dat, sha256: 7297b9060522f8d06daf6e767e44cd143839e7fffacded13f81ffe3e6e08dad5}
      - {name: 20201111_130722_mode_1_xst_sb285.dat, sha256: 24d1a7651b91b0af8015869756a41969a1b285bf358ea2c7dbc6d4785e5c78b9}
      - {name: 20201111_130737_mode_1_xst_sb290.dat, sha256: ce81c2c72b8aaa2e7b7ccc494b2ea9f5680cc1d3f116944f5d9f69419f06ce02}
      - {name: 20201111_130752_mode_1_xst_sb295.dat, sha256: 8b0a47074220c1f6808bf53f6ae4ba71d79d3053b49b07c5858b9dfc2c448bf5}
      - {name: 20201111_130807_mode_1_xst_sb300.dat, sha256: 818fcae7df15f4ba5c1a8d308d3f7aa538cc36538a4d8ff020b61206c93ae5d9}
      - {name: 20201111_130822_mode_1_xst_sb305.dat, sha256: 005fc48059760aa9fe50f60ebe88a3ccd0e913b09fc9e12a2836d9e94871d07c}
      - {name: 20201111_130837_mode_1_xst_sb310.dat, sha256: abb1fad4acca62af7209057ae5e39bc68b63f13d3e8108467ae0aef02f1c957a}
      - {name: 20201111_130852_mode_1_xst_sb315.dat, sha256: a27c32e5df85b64edfe607fd235fc7762760c3b7376ed90223cbc2ebacc8899a}
      - {name: 20201111_130907_mode_1_xst_sb320.dat, sha256: 180100f0b5044a1b0f927e52f35c751d9b6c19e5ef16ab2413d1fe9e2bba518b}
      - {name: 20201111_130922_mode_1_xst_sb325.dat, sha256: 72e9618eb699785f0efcda3d05f93307d6afaddf5bbdda3f6fa8d33d70b86b6d}
      - {name: 20201111_130937_mode_1_xst_sb330.dat, sha256: fd7364a8a0b04983fff2c3d5c679752dd65ce1cbdb1cc3eec637a28c9ee08d67}
      - {name: 20201111_130952_mode_1_xst_sb335.dat, sha256: 60a872fbe6cfadd3c3adb1e49834fe40b13e5fbd5509c30cef5edcfa426169e6}
      - {name: 20201111_131007_mode_1_xst_sb340.dat, sha256: d8400d89db784537efdb5948f3c60ed122f0d81f4fbb761cf50b0cc65f41b397}
      - {name: 20201111_131022_mode_1_xst_sb345.dat, sha256: e888d4ca6037afaa02287ffe8e5e95a26e273afb32cb18fa9320c777a54ac487}
      - {name: 20201111_131037_mode_1_xst_sb350.dat, sha256: 0e4fecae65d86cc962df0119bc4a384bf0f69b4a38da781b5ef658bed452f577}
      - {name: 20201111_131052_mode_1_xst_sb355.dat, sha256: 570180013ccea6bb86d1b74a0b096385b81d38a378573e267c3d7c00406af6c5}
      - {name: 20201111_131107_mode_1_xst_sb360.dat, sha256: bb13c81747cc6f8940649499ef0e34a8ee5ab00b2d86dc1adcee915cfbfca2c4}
      - {name: 20201111_131122_mode_1_xst_sb365.dat, sha256: e61d82955312fc52e7a50313ddd3449934a49e12b731841300aac017269a5d5c}
      - {name: 20201111_131137_mode_1_xst_sb370.dat, sha256: 5e55f7dc589b6d2e68adc67c3129d74f336f834ced07f4bc97ad4af72196556a}
      - {name: 20201111_131152_mode_1_xst_sb375.dat, sha256: bd3545721b42aec4cd40fa776771144400d3d0f7b691fad07e134c2198ec37b5}
      - {name: 20201111_131207_mode_1_xst_sb380.dat, sha256: fe19fc585eb832e196eb650b6952c4fe67725a5fb88184057a3ac07938872f8d}
      - {name: 20201111_131222_mode_1_xst_sb385.dat, sha256: d8dfccb7c31d52c89fbce9eb0c113cea08121cbf2aef70b0f67ccad2ea65ba55}
      - {name: 20201111_131237_mode_1_xst_sb390.dat, sha256: 31af8a250f90ee5c72ea16826ec720e5021bc8328359d6e71a6d20a436ec1a52}
      - {name: 20201111_131252_mode_1_xst_sb395.dat, sha256: d0bada4c7b3792328d34494f7cb42220569d8953028f033424037cb16737e279}
      - {name: 20201111_131307_mode_1_xst_sb400.dat, sha256: 020dc14b19cc430d32ba07a54f675925cd00fe426467f90b23e571ff0fd3ff16}
      - {name: 20201111_131322_mode_1_xst_sb405.dat, sha256: 6fb92947da979404db2e649bb18f524e0df42916b88dcdb92803398f2039b705}
      - {name: 20201111_131337_mode_1_xst_sb410.dat, sha256: 5b6ce17faa79277f2c3bf0f3da0ffc50875fce65cbb097695ffe5ad29514378c}

  rs509:
    description: 1 s at 68.4 MHz, with Cas A, Cyg A and the Sun
    credit: ASTRON, lofar-astron/lofarimaging
    licence: Apache-2.0
    folder: rs509
    url: https://raw.githubusercontent.com/lofar-astron/lofarimaging/0cf2f9201460d08a5e0bb0b78dffc33a0b9565d0/test
    station: RS509
    antenna_set: LBA_SPARSE_EVEN
    subband: 350
    caltable:
      name: CalTable-509-LBA_SPARSE_EVEN-10_90.dat
      url: https://raw.githubusercontent.com/lofar-astron/lofarimaging/0cf2f9201460d08a5e0bb0b78dffc33a0b9565d0/test/CalTables/RS509/CalTable-509-LBA_SPARSE_EVEN-10_90.dat
      sha256: d3fd25ece8057a4b93693d2fb945222945ef1901a0a0ff26ec61dd713d45ddbe
    files:
      - {name: 20170621_072634_sb350_xst.dat, sha256: 534532fdedcd1e01d0c95addf3398ef4b5f41aa5ff0d532955ef6207eca6e989}

  se607:
    description: 1 s at 60.0 MHz, with Cas A and Cyg A
    credit: sabourke/lofarstationdata
    licence: GPL-3.0
    folder: se607
    url: https://raw.githubusercontent.com/sabourke/lofarstationdata/c1e480cf7436a9af4d9a99f2027e1617e388b4b6/examples
    station: SE607
    antenna_set: LBA_INNER
    subband: 307
    caltable:
      name: CalTable-SE607-mode3-2015.10.07.dat
      sha256: 22fcc47571ae1320f6f0aadc07dde4ada88e4f322f50ccb484b26f41cda474ec
    files:
      - {name: 20151122_125835_xst.dat, sha256: 96ed4457b17bebf1feaee035b8a4b66f93cd52e09f0f1b0775cb61ca58164ead}

  ie613:
    description: five single slots at 41.0 MHz, spread over a day
    credit: David McKenna, David-McKenna/allSkyImaging
    licence: none stated
    folder: ie613
    url: https://raw.githubusercontent.com/David-McKenna/allSkyImaging/e20a4bb48cca7814c32326177c121e149664764c/sampleDataMode3
    station: IE613
    antenna_set: LBA_INNER
    subband: 210
    caltable:
      name: CalTable_613_mode3.dat
      url: https://raw.githubusercontent.com/2baOrNot2ba/iLiSA/2f7131851ad21791e616d3d04989cb7875c36ca4/ilisa/antennameta/share/CalTables/IE613/data/CalTable_613_mode3.dat
      sha256: da55095e2f9f6dde111245b24de919c0550ecea949369f949b7e8844898c9bed
      credit: M. H. D. van der Wiel, in 2baOrNot2ba/iLiSA
      licence: ISC
    files:
      - {name: 20181001_111255_sb210_xst.dat, sha256: bd45b532411af777802cadcbc090b315789d2a7b72d31f6e4575342c9c617b74}
      - {name: 20181001_143525_sb210_xst.dat, sha256: b4db7bedd8065446f382fb4776c5ed114359605c268a5d0daef2b3986016c76a}
      - {name: 20181001_204640_sb210_xst.dat, sha256: 4d93fd4ea98868b8cda833a6d6e6fb3ab9e41c3ce2f6cbfe885cb14b213ff839}
      - {name: 20181002_025755_sb210_xst.dat, sha256: 425955b06a53b8d468c7d0fd6a23a6523bd98e186e82d39562c844d73d73abde}
      - {name: 20181002_090910_sb210_xst.dat, sha256: dfcd4fb42fc4f8f1423efada1b7574f63f75b79f14004eda371c53fd04edb283}

  ie613_hba:
    description: two slots at 119.7 MHz with one dipole per tile, showing Cas A, Cyg A, Tau A and the Galactic plane
    credit: David McKenna, David-McKenna/allSkyImaging
    licence: none stated
    folder: ie613
    url: https://raw.githubusercontent.com/David-McKenna/allSkyImaging/e20a4bb48cca7814c32326177c121e149664764c/sampleDataMode5
    station: IE613
    antenna_set: HBA
    dipoles: Generic_Int_201512
    mode: 5
    subband: 101
    files:
      - {name: 20181118_002302_sb101_xst.dat, sha256: 1f0a67477b9061e0e2bd2c648f7e591bc1081efc43c5ea3bcae821fa5c58ae46}

  ie613_hba_day:
    description: six more epochs of that day and setting, with the station's table
    credit: David McKenna, David-McKenna/allSkyImaging
    licence: none stated
    folder: ie613_hba
    url: https://raw.githubusercontent.com/David-McKenna/allSkyImaging/e20a4bb48cca7814c32326177c121e149664764c/sampleDataMode5
    station: IE613
    antenna_set: HBA
    dipoles: Generic_Int_201512
    mode: 5
    subband: 101
    caltable:
      name: CalTable_613_mode5.dat
      url: https://raw.githubusercontent.com/2baOrNot2ba/iLiSA/2f7131851ad21791e616d3d04989cb7875c36ca4/ilisa/antennameta/share/CalTables/IE613/data/CalTable_613_mode5.dat
      sha256: 6a3b8c1b65455e2df02f6959a270632da3a5d37d8334c600203dcc6e7707c3f0
      credit: 2baOrNot2ba/iLiSA
      licence: ISC
    files:
      - {name: 20181118_050117_sb101_xst.dat, sha256: b4ec8afe8510ab9cc0b47c34ad73b4e1361ffec47a73d20074582e8ebe22c32d}
      - {name: 20181118_083556_sb101_xst.dat, sha256: 40c0f41d153664c2e43add3449d64bc01f7c5c1b16497443709d7e290e55a484}
      - {name: 20181118_112253_sb101_xst.dat, sha256: 9d55500c73cac36649b1cb11e04cac42df7ea8adbfc422daccc17416ad72a6fb}
      - {name: 20181118_144138_sb101_xst.dat, sha256: d9a26376f32d22f6dfcc8b3e350d5324f7e63f2170cc0f21ef9faf8f35327b7e}
      - {name: 20181118_180023_sb101_xst.dat, sha256: cd8b675f2734483e409202ebce9976566747aaef94bc2af8f1ad39a9fc514db5}
      - {name: 20181118_223838_sb101_xst.dat, sha256: 598d9a4eb62db3d8af43d7ca719e7ae41c62bf47a1986135bcc1b4153cdeb82c}

  lv614:
    description: 1 s at 23.4 MHz, where interference from the south-east horizon hides the sky
    credit: JanFPV/lofar-RFI-detection
    licence: Apache-2.0
    folder: lv614
    url: https://raw.githubusercontent.com/JanFPV/lofar-RFI-detection/f29641b92c621035e505b663641ebc0ec1c22334/lofarimaging/rfi_tools
    station: LV614
    antenna_set: LBA_INNER
    subband: 120
    files:
      - {name: 20230111_071514_xst.dat, sha256: 7ad545a3d5bbe5ccce62a8f3993d39df393b3309b23d5039d0e9b20c40d16b15}
      - {name: 20230111_071514_xst.h, sha256: 93508e777a50e64c59d5e9611a4430f035cccb1f2e335f53d8a5cd7d49b8b6d8}
