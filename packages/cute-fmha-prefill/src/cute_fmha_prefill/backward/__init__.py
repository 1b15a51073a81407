"""The gradients of attention: `before`, a chip's main kernel and `after`, in three launches."""
