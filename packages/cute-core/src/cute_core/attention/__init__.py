"""What attention kernels share: sequences, masks, pages, softmax, the combine and variants."""
