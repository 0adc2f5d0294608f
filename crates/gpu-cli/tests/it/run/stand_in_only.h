/* The scenarios of client.c that need the stand-in driver. */

/* The children may find any of the library's locks held. The stand-in fails each call in a child,
 * where NVIDIA's driver goes on with its parent's state and locks. */
static void calls_in_children(void) {
  pthread_t thread;
  Address block = filled(MIB, 1, s), other;
  pthread_create(&thread, NULL, churn, (void *)60);
  for (int i = 0; i < 8; i++)
    fork() ? expect_child() : (alarm(60), exit(d.cuMemAllocAsync(&other, 1, s) && d.cuMemFreeAsync(block, s) ? 7 : 1));
  pthread_join(thread, NULL);
  OK(cuMemFreeAsync(block, s));
}

/* The driver's pool serves what the heap cannot, here because the stand-in makes no more pages. */
static void no_pages(void) {
  setenv("STAND_IN_NO_PAGES", "1", 1);
  Address block = filled(200 * MIB, 1, s);
  TRUE(figure(USED) < 200 * MIB);
  OK(cuMemFreeAsync(block, s));
}

static void second_device(void) {
  Handle first = s;
  Address block = filled(MIB, 1, first);
  start(1);
  memory();
  order(first, s);
  OK(cuMemFreeAsync(block, s));
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  IS(figure(USED), 0);
}

/* The stand-in lacks `cuArrayCreate`, which the library has a hook for. */
static void unknown_version(void) {
  void *found;
  IS(look_up("cuMemFree", &found, 99000, 0, NULL), 0);
  TRUE(found == (void *)abort);
  IS(look_up("cuArrayCreate", &found, 12000, 0, NULL), 0);
  TRUE(!found && !dlsym(dlopen("libcuda.so", RTLD_NOW), "cuArrayCreate_v2"));
}

/* The heap of device 0 has an event in the context of device 1, behind a plain free. */
static Address entangle(int live) {
  Handle graph;
  start(1);
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuDevicePrimaryCtxRelease(0));
  OK(cuCtxSetCurrent(context));
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(cuStreamCreate(&s, 1));
  Address kept = live ? filled(MIB, 2, s) : 0;
  OK(cuMemFree(filled(8 * MIB, 1, s)));
  OK(cuStreamBeginCapture(s, GLOBAL));
  OK(cuStreamEndCapture(s, &graph));
  return kept;
}
static void reset_other_device(void) {
  for (int live = 0; live < 2; live++) {
    Address kept = entangle(live);
    OK(cuDevicePrimaryCtxReset(1));
    IS(held_after_trim(0), live * 2 * MIB);
    if (live) expect(kept, MIB, 2, s);
    OK(cuMemFree(filled(8 * MIB, 1, s)));
    IS(held_after_trim(0), live * 2 * MIB);
  }
}
static void release_each_device(void) {
  int active;
  entangle(0);
  for (int device = 0; device < 2; device++) OK(cuDevicePrimaryCtxRelease(device));
  for (int device = 0; device < 2; device++) {
    OK(cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active));
    IS(active, 0);
  }
}

/* A reset ends a capture, and the heap serves again afterwards. */
static void reset_in_capture(void) {
  OK(cuStreamBeginCapture(s, GLOBAL));
  filled(MIB, 1, s);
  OK(cuDevicePrimaryCtxReset(0));
  start(0);
  memory();
}

/* A block that has outlasted a reset is freed by a thread with no context. */
static void no_context_after_reset(void) {
  pthread_t thread;
  Address block = filled(MIB, 1, s);
  OK(cuDevicePrimaryCtxReset(0));
  start(0);
  pthread_create(&thread, NULL, free_on_s, (void *)block);
  pthread_join(thread, NULL);
}

/* A graph that gets the handle of a destroyed one does not allocate that one's result. */
static void same_handle(void) {
  Handle branch, graph, empty;
  Address result;
  OK(cuStreamCreate(&branch, 1));
  Handle first = capture(s, branch, 1, &result);
  OK(cuStreamBeginCapture(s, GLOBAL));
  OK(cuStreamEndCapture(s, &graph));
  OK(cuGraphInstantiateWithFlags(&empty, graph, 0));
  OK(cuGraphLaunch(first, s));
  OK(cuMemFreeAsync(result, s));
  OK(cuGraphLaunch(empty, s));
  IS(figure(USED), 0);
  OK(cuGraphExecDestroy(first));
  IS(held_after_trim(0), 0);
}

/* One stream captures two branches that may run at once, so their temporaries must differ. */
static void branches_on_one_stream(void) {
  enum { ADD, SET };
  Handle graph;
  Address temporaries[4];
  OK(cuStreamBeginCapture(s, GLOBAL));
  for (int i = 0; i < 4; i++) {
    OK(cuMemFreeAsync(temporaries[i] = filled(MIB, 1, s), s));
    OK(cuStreamUpdateCaptureDependencies(s, NULL, 0, i == 1 ? SET : ADD));
  }
  OK(cuStreamEndCapture(s, &graph));
  TRUE(temporaries[0] == temporaries[1] && temporaries[1] != temporaries[2] && temporaries[2] == temporaries[3]);
}

/* In the stand-in each of these calls needs most of the device for a moment, and reads no argument. */
static void room_for_each_call(void) {
  const char *names[] = {"cuMipmappedArrayCreate", "cuModuleLoad", "cuModuleLoadDataEx",
                         "cuModuleLoadFatBinary", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    int (*call)(long, long, long, long, long, long, long, long, long, long) = find("proc", names[i], names[i], 12000);
    enter(names[i]);
    pass_through(200 * MIB);
    IS(call(0, 0, 0, 0, 0, 0, 0, 0, 0, 0), 0);
  }
}

/* A library's constructor runs under the loader's lock, and uses CUDA while another thread makes a heap. */
static pthread_t beside;
static void *allocate_once(void *unused) {
  OK(cuCtxSetCurrent(context));
  pass_through(MIB);
  return unused;
}
void in_constructor(void) {
  Handle retained;
  pthread_create(&beside, NULL, allocate_once, NULL);
  usleep(200000);
  OK(cuDevicePrimaryCtxRetain(&retained, 0));
  pass_through(MIB);
}
static void constructor(void) {
  pass_through(MIB);
  start(1);
  alarm(20);
  TRUE(dlopen("./plugin.so", RTLD_NOW));
  pthread_join(beside, NULL);
}

#define STAND_IN_ONLY S(calls_in_children), S(no_pages), S(second_device), S(unknown_version), \
  S(reset_other_device), S(release_each_device), \
  S(reset_in_capture), S(no_context_after_reset), \
  S(same_handle), \
  S(branches_on_one_stream), \
  S(room_for_each_call), \
  S(constructor)
