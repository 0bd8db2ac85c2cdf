fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "kubelet")]
    {
        let files = ["registration.proto", "dra.proto", "health_v1.proto", "health_v1alpha1.proto"];
        tonic_prost_build::configure().compile_fds(protox::compile(files, ["proto"])?)?;
    }
    Ok(())
}
