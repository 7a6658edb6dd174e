/* The two questions that autograd asks about GPUs without going through the dispatcher. */

signed char gpus;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return gpus; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = 0; }
