"""Steps of work: a block of data in, a result out."""
