//! How calls run: awaited as builders, cancelled, on threads that may block, and across a `fork`.

mod blocking;
mod cancel;
mod per_process;

pub use blocking::blocking;
pub(crate) use blocking::{OnDrop, blocking_until};
pub use cancel::cancellable;
pub(crate) use cancel::{Abandoned, Cancel, settle};
pub use per_process::PerProcess;

/// The future that a builder becomes when it is awaited.
pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Makes a builder awaitable through its `send` method.
macro_rules! awaitable {
    ($builder:ident => $output:ty) => {
        impl<'a> IntoFuture for $builder<'a> {
            type Output = $crate::Result<$output>;
            type IntoFuture = $crate::task::BoxFuture<'a, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                Box::pin(self.send())
            }
        }
    };
}
pub(crate) use awaitable;
