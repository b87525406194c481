//! Contexts, and which one is current on each thread.

use std::collections::HashSet;

use super::{Driver, Gpu, Handle, this_thread};
use crate::status::{Outcome, Status};

pub struct Context {
    gpu: Gpu,
    holders: usize,
    peers: HashSet<Handle>,
}

/// A primary context has the same handle each time that it is made.
fn primary(gpu: Gpu) -> Handle {
    0x1000 + 8 * gpu
}

impl Driver {
    pub fn retain_primary(&mut self, gpu: Gpu) -> Handle {
        self.hold(primary(gpu), gpu)
    }

    pub fn release_primary(&mut self, gpu: Gpu) -> Outcome {
        self.release(primary(gpu))
    }

    pub fn create_context(&mut self, gpu: Gpu) -> Handle {
        let context = self.new_handle();
        self.stack().push(context);
        self.hold(context, gpu)
    }

    pub fn destroy_context(&mut self, context: Handle) -> Outcome {
        if context == primary(self.gpu_of(context)?) {
            return Err(self.ledger.refuse(Status::InvalidContext, "the context is a primary one"));
        }
        self.stack().pop_if(|top| *top == context);
        self.release(context)
    }

    fn hold(&mut self, context: Handle, gpu: Gpu) -> Handle {
        let fresh = Context { gpu, holders: 0, peers: HashSet::new() };
        self.contexts.entry(context).or_insert(fresh).holders += 1;
        context
    }

    fn release(&mut self, context: Handle) -> Outcome {
        let state = self.context(context)?;
        state.holders -= 1;
        if state.holders == 0 {
            let gpu = state.gpu;
            self.finish_context(context);
            self.forget_streams_and_events(context);
            self.reclaim(context);
            self.trim(gpu);
            self.contexts.remove(&context);
        }
        Ok(())
    }

    fn context(&mut self, context: Handle) -> Outcome<&mut Context> {
        let gone = "the context was released, or never existed";
        let state = self.contexts.get_mut(&context);
        state.ok_or_else(|| self.ledger.refuse(Status::InvalidContext, gone))
    }

    pub fn gpu_of(&mut self, context: Handle) -> Outcome<Gpu> {
        Ok(self.context(context)?.gpu)
    }

    /// The calling thread's contexts, with the current one last.
    pub fn stack(&mut self) -> &mut Vec<Handle> {
        self.stacks.entry(this_thread()).or_default()
    }

    pub fn current(&mut self) -> Outcome<Handle> {
        let Some(&context) = self.stack().last() else {
            return Err(self.ledger.refuse(Status::InvalidContext, "this thread has no context"));
        };
        self.gpu_of(context).map(|_| context)
    }

    pub fn current_gpu(&mut self) -> Outcome<Gpu> {
        let context = self.current()?;
        self.gpu_of(context)
    }

    pub fn can_reach(&self, gpu: Gpu, peer: Gpu) -> bool {
        self.config.peer && gpu != peer
    }

    pub fn enable_peer(&mut self, peer: Handle) -> Outcome {
        let (context, gpu, far) = (self.current()?, self.current_gpu()?, self.gpu_of(peer)?);
        if !self.can_reach(gpu, far) {
            return Err(Status::PeerAccessUnsupported);
        }
        let new = self.context(context)?.peers.insert(peer);
        if new { Ok(()) } else { Err(Status::PeerAccessAlreadyEnabled) }
    }

    pub fn disable_peer(&mut self, peer: Handle) -> Outcome {
        let context = self.current()?;
        let known = self.context(context)?.peers.remove(&peer);
        if known { Ok(()) } else { Err(Status::PeerAccessNotEnabled) }
    }
}
