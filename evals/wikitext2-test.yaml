# WikiText-2, raw test split (Merity et al. 2016, from Wikipedia; CC BY-SA).
# Rows are joined by two newlines, as in published perplexities.
version: 1
local: wikitext2/wiki.test.raw
hub: {data: Salesforce/wikitext, config: wikitext-2-raw-v1, split: test, column: text}
