//! Modules, whose kernels are closures defined by name.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use gpu_sys::{Address, DriverResult, LaunchShape, RawFunction, RawModule, RawStream, Status};

use crate::call::Call;
use crate::engine::named;
use crate::execute::{Body, panic_message};
use crate::ledger::Resource;
use crate::state::{Outcome, State, require};
use crate::{Access, Kernel, ReportKind, Sim};

/// The dynamic shared memory that an H100's block can opt in to.
const MOST_SHARED: usize = 227 << 10;

const ELF: &[u8] = b"\x7fELF";
const FATBIN: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

type Definition = Arc<dyn Fn(&Launch<'_>) -> Plan + Send + Sync>;

/// The arguments of one launch of a [defined](Sim::define_kernel) kernel.
#[derive(Debug)]
pub struct Launch<'a> {
    shape: LaunchShape,
    parameters: &'a [&'a [u8]],
}

impl Launch<'_> {
    /// The grid, the block and the shared memory.
    pub fn shape(&self) -> LaunchShape {
        self.shape
    }

    /// The bytes of a parameter, as in `u32::from_ne_bytes(launch.parameter(2))`.
    ///
    /// # Panics
    ///
    /// If there is no such parameter of `N` bytes. That fails the launch, with a report.
    pub fn parameter<const N: usize>(&self, index: usize) -> [u8; N] {
        let bytes = self.parameters[index];
        assert!(bytes.len() == N, "parameter {index} has {} bytes, not {N}", bytes.len());
        std::array::from_fn(|at| bytes[at])
    }

    /// A parameter that is a pointer. Panics as [`parameter`](Self::parameter) does.
    pub fn address(&self, index: usize) -> Address {
        Address::from_ne_bytes(self.parameter(index))
    }
}

/// What one launch touches, and what it does when its turn comes.
#[derive(Clone)]
pub struct Plan {
    accesses: Vec<Access>,
    /// The addresses from which it reaches blocks that it learns of only when it runs.
    bases: Vec<Address>,
    body: Arc<dyn Fn(&mut Kernel) + Send + Sync>,
}

impl Plan {
    /// A kernel that touches exactly `accesses`. A graph runs `body` once for each replay.
    pub fn new(
        accesses: impl Into<Vec<Access>>,
        body: impl Fn(&mut Kernel) + Send + Sync + 'static,
    ) -> Self {
        Self { accesses: accesses.into(), bases: Vec::new(), body: Arc::new(body) }
    }

    /// Lets the body [`reach`](Kernel::reach) memory that it finds in a table. `base` is the parameter that
    /// was given a block pool, a lease of its blocks or a growable buffer.
    #[must_use]
    pub fn reaching(mut self, base: Address) -> Self {
        self.bases.push(base);
        self
    }

    /// What a launch that is enqueued now touches, or may.
    fn accesses(&self, state: &State) -> Vec<Access> {
        let holders = state.checker.iter().map(|checker| &checker.holders);
        let claims = holders.flat_map(|all| self.bases.iter().flat_map(|&base| all.claims(base)));
        self.accesses.iter().copied().chain(claims).collect()
    }

    /// One run.
    pub(crate) fn body(&self) -> Body {
        let body = Arc::clone(&self.body);
        Box::new(move |kernel| body(kernel))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("accesses", &self.accesses).finish_non_exhaustive()
    }
}

struct Module {
    device: u32,
    /// The kernels that PTX declares. A binary is not read, and may hold any.
    entries: Option<Vec<String>>,
}

struct Function {
    module: RawModule,
    name: String,
    shared_limit: usize,
}

#[derive(Default)]
pub(crate) struct Modules {
    definitions: HashMap<String, Definition>,
    loaded: BTreeMap<RawModule, Module>,
    functions: BTreeMap<RawFunction, Function>,
    handles: usize,
}

impl Modules {
    fn handle(&mut self) -> usize {
        self.handles += 1;
        0x7000_0000 + 16 * self.handles
    }
}

/// The names after each `.entry` of PTX.
fn entries(text: &str) -> Vec<String> {
    let name = |rest: &str| {
        let end = |c: char| c == '(' || c.is_whitespace();
        rest.trim_start().split(end).next().map(str::to_owned)
    };
    text.split(".entry").skip(1).filter_map(name).collect()
}

impl State {
    pub(crate) fn module_load(
        &mut self,
        device: u32,
        image: &[u8],
        log: &mut String,
    ) -> Outcome<RawModule> {
        let entries = if image.starts_with(ELF) || image.starts_with(FATBIN) {
            None
        } else {
            let text = String::from_utf8_lossy(image);
            require(text.contains(".version"), Status::INVALID_IMAGE)?;
            if !text.contains(".target") || text.matches('{').count() != text.matches('}').count() {
                log.push_str("error: the PTX has no .target, or its braces do not match");
                return Err(Status::INVALID_PTX);
            }
            Some(entries(&text))
        };
        let handle = RawModule(self.modules.handle());
        self.modules.loaded.insert(handle, Module { device, entries });
        self.opened(Resource::Module(handle), device, 0);
        Ok(handle)
    }

    pub(crate) fn module_unload(&mut self, device: u32, module: RawModule) -> Outcome<()> {
        self.require_module(device, module)?;
        self.modules.loaded.remove(&module);
        self.modules.functions.retain(|_, function| function.module != module);
        self.ledger.close(Resource::Module(module));
        Ok(())
    }

    pub(crate) fn module_function(
        &mut self,
        device: u32,
        module: RawModule,
        name: &str,
    ) -> Outcome<RawFunction> {
        self.require_module(device, module)?;
        let shared_limit = self.properties(device).shared_memory_per_block;
        let modules = &mut self.modules;
        let entries = modules.loaded[&module].entries.as_ref();
        let declared = entries.is_none_or(|entries| entries.iter().any(|entry| entry == name));
        require(declared && modules.definitions.contains_key(name), Status::NOT_FOUND)?;
        let known = modules.functions.iter().find(|(_, f)| f.module == module && f.name == name);
        if let Some((&handle, _)) = known {
            return Ok(handle);
        }
        let handle = RawFunction(modules.handle());
        modules.functions.insert(handle, Function { module, name: name.to_owned(), shared_limit });
        Ok(handle)
    }

    pub(crate) fn function_allow_shared(
        &mut self,
        device: u32,
        function: RawFunction,
        bytes: usize,
    ) -> Outcome<()> {
        let function = self.function(device, function)?;
        require(bytes <= MOST_SHARED, Status::INVALID_VALUE)?;
        function.shared_limit = bytes;
        Ok(())
    }

    fn require_module(&mut self, device: u32, module: RawModule) -> Outcome<()> {
        if self.modules.loaded.get(&module).is_some_and(|module| module.device == device) {
            return Ok(());
        }
        Err(self.not_live("module of this device", module.0 as u64, Status::INVALID_HANDLE))
    }

    fn function(&mut self, device: u32, handle: RawFunction) -> Outcome<&mut Function> {
        let Some(function) = self.modules.functions.get(&handle) else {
            return Err(self.not_live("function", handle.0 as u64, Status::INVALID_HANDLE));
        };
        self.require_module(device, function.module)?;
        self.modules.functions.get_mut(&handle).ok_or(Status::INVALID_HANDLE)
    }

    /// The name of `function`, if the device can launch it in this shape.
    fn launchable(
        &mut self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
    ) -> Outcome<String> {
        let function = self.function(device, function)?;
        require(shape.shared_bytes as usize <= function.shared_limit, Status::INVALID_VALUE)?;
        let name = function.name.clone();
        let limits = self.properties(device);
        let within =
            |size: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&size[i]));
        let fits = within(shape.grid, limits.max_grid)
            && within(shape.block, limits.max_block)
            && shape.block.iter().map(|&n| u128::from(n)).product::<u128>()
                <= limits.max_threads_per_block.into();
        require(fits, Status::INVALID_VALUE).map(|()| name)
    }
}

impl Sim {
    /// Says what the kernel called `name` does, in every module that declares it. The simulator
    /// cannot run device code, so looking up a kernel with no definition gives `NOT_FOUND`.
    ///
    /// `plan` is called during each launch, on the launching thread.
    ///
    /// ```
    /// use gpu_sim::{Access, Plan, Sim};
    ///
    /// fn invert(launch: &gpu_sim::Launch<'_>) -> Plan {
    ///     let bytes = u32::from_ne_bytes(launch.parameter(1)) as usize;
    ///     Plan::new([Access::read_write(launch.address(0), bytes)], |kernel| {
    ///         kernel.bytes_mut(0).iter_mut().for_each(|byte| *byte = !*byte);
    ///     })
    /// }
    /// // SAFETY: it touches only what its parameters name.
    /// unsafe { Sim::new().define_kernel("invert", invert) };
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch), at every launch. A plan meets that if it keeps to the memory
    /// that the real kernel would use.
    pub unsafe fn define_kernel(
        &self,
        name: &str,
        plan: impl Fn(&Launch<'_>) -> Plan + Send + Sync + 'static,
    ) {
        // Bound, so that the closure it replaces is dropped outside the lock.
        let _old = self.engine.lock().modules.definitions.insert(name.to_owned(), Arc::new(plan));
    }

    pub(crate) fn launch_defined(
        &self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
        parameters: &[&[u8]],
        stream: RawStream,
    ) -> DriverResult<()> {
        let (name, definition) = self.engine.call(Call::LaunchKernel, device, |state| {
            let name = state.launchable(device, function, shape)?;
            let definition = state.modules.definitions.get(&name).ok_or(Status::NOT_FOUND)?;
            Ok((name, Arc::clone(definition)))
        })?;
        let mut plan = None;
        let panic = panic_message(|| plan = Some(definition(&Launch { shape, parameters })));
        named(Call::LaunchKernel, || {
            let mut state = self.engine.lock();
            state.call = Call::LaunchKernel;
            let Some(plan) = &plan else {
                let why = panic.unwrap_or_default();
                state.report(ReportKind::KernelPanic, format!("kernel `{name}`: {why}"));
                return Err(Status::INVALID_VALUE);
            };
            let stream = state.stream(device, stream)?;
            let (name, plan) = (name.clone(), plan.clone());
            state.run_or_capture(stream, move |state, stream| {
                // A replay may come after the module has been unloaded.
                state.function(device, function)?;
                state.launch(stream, &name, &plan.accesses(state), plan.body());
                Ok(())
            })?;
            self.engine.advance(&mut state);
            Ok(())
        })
    }
}
