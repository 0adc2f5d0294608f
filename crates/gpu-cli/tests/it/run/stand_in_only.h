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

#define STAND_IN_ONLY S(calls_in_children), S(no_pages), S(second_device), S(unknown_version)
