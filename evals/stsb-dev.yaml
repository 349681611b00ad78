# STS Benchmark, English dev split (Cer et al. 2017; packaged by Philip May). Scores run from 0 to 5
# and are CC BY-SA 4.0; the sentences keep the licences of their sources.
version: 1
holds: pairs
local: stsb/stsb-en-dev.csv
hub: {data: PhilipMay/stsb_multi_mt, config: en, split: dev}
